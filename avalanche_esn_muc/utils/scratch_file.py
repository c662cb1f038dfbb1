"""Temporary storage on disk that cannot outlive the process."""

import tempfile
import weakref
from collections import defaultdict
from functools import cached_property
from typing import IO


class ScratchFile:
    """Store byte strings by key in a file without a name, which the operating system frees even after a kill."""

    def __init__(self) -> None:
        self._extents: dict[str, tuple[int, int]] = {}
        self._free_offsets_by_size: dict[int, list[int]] = defaultdict(list)
        self._end_offset = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def write(self, key: str, content: bytes) -> None:
        """Store `content`, reusing the space of a deleted entry of the same size."""
        self.delete(key)
        free_offsets = self._free_offsets_by_size[len(content)]
        offset = free_offsets.pop() if free_offsets else self._end_offset
        self._file.seek(offset)
        if self._file.write(content) != len(content):
            raise OSError("the temporary directory is full")
        self._extents[key] = offset, len(content)
        self._end_offset = max(self._end_offset, offset + len(content))

    def read(self, key: str) -> bytes:
        """Return the content stored under `key`."""
        offset, size = self._extents[key]
        self._file.seek(offset)
        return self._file.read(size)

    def delete(self, key: str) -> None:
        """Remove `key`, if it is present."""
        if key in self._extents:
            offset, size = self._extents.pop(key)
            self._free_offsets_by_size[size].append(offset)
