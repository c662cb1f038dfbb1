"""Memoization of values that are derived from weights."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor


class DerivedWeightCache:
    """A cache whose entries are invalidated when their source tensors change. A copy or a pickle of it is empty.

    A write through `.data` does not increment a tensor's version, so the owner also clears the cache in `train()`.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[list[Tensor], list[tuple[int, int]], Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DerivedWeightCache, ()

    def get[T](self, key: Hashable, sources: Iterable[Tensor], derive: Callable[[], T]) -> T:
        """Return the result of `derive`, which is called only if `key` is new or its `sources` have changed."""
        entry = self._entries.get(key)
        if entry is None or entry[1] != _get_versions(entry[0]):
            tensors = list(sources)
            with torch.no_grad():
                entry = self._entries[key] = tensors, _get_versions(tensors), derive()
        value: T = entry[2]
        return value

    def clear(self) -> None:
        """Remove all entries."""
        self._entries.clear()


def _get_versions(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]
