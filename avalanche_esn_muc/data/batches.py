"""Class ids, batch sizes, samplers and sharded iteration for the dataset of a stage."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from avalanche_esn_muc.data.samples import collate_unmixed, read_class_ids
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.progress import track_progress

BATCH_SIZE = 128
"""The batch size of both papers."""
MIN_BATCH_SIZE = 16


def get_class_ids(dataset: AvalancheDataset) -> list[int]:
    """Return the sorted, distinct class ids of `dataset`, after any `target_transform`.

    Raises:
        ValueError: If `dataset` is empty or has a negative class id.
    """
    if len(dataset) == 0:
        raise ValueError("the experience has no images")
    class_ids = sorted(set(read_class_ids(dataset)))
    if class_ids[0] < 0:
        raise ValueError(f"class ids must be non-negative, got {class_ids[0]}")
    return class_ids


def get_targets(dataset: AvalancheDataset) -> Tensor:
    """Return the class id of each image in `dataset`, after any `target_transform`, shape [num_images]."""
    return torch.tensor(read_class_ids(dataset))


def select_batch_size(image_count: int, epoch_count: int, min_step_count: int) -> int:
    """Return `BATCH_SIZE`, halved (down to `MIN_BATCH_SIZE`) until a stage has at least `min_step_count` steps."""
    batch_size = BATCH_SIZE
    while batch_size > MIN_BATCH_SIZE and image_count * epoch_count < min_step_count * batch_size:
        batch_size //= 2
    return batch_size


class ShardedBatchSampler:
    """Yield the index lists of one epoch's batches, from this rank's shard of the dataset.

    All ranks take the same number of steps. A last batch of one image is merged into the previous batch, because
    BatchNorm cannot train on it.

    Args:
        image_count: The size of the whole dataset.
        batch_size: The number of images per step, summed over ranks.
        shuffle: Whether to permute the shard in each epoch.
        drop_last: Whether to drop an incomplete last batch.

    Attributes:
        indices: The dataset indices of the shard, shape [shard_size].
    """

    def __init__(self, image_count: int, batch_size: int, *, shuffle: bool = True, drop_last: bool = False) -> None:
        world_size = distributed.get_world_size()
        if image_count < world_size:
            raise ValueError(f"a stage needs at least one image for each of {world_size} processes, got {image_count}")
        self.indices = torch.tensor(distributed.get_shard_indices(image_count))
        self.shuffle, self.drop_last = shuffle, drop_last
        self.local_batch_size = math.ceil(batch_size / world_size)
        full_batch_count, remainder = divmod(image_count // world_size, self.local_batch_size)
        self.step_count = max(1, full_batch_count + (remainder > 1 and not drop_last))

    def __len__(self) -> int:
        return self.step_count

    def __iter__(self) -> Iterator[list[int]]:
        indices = (self.indices[torch.randperm(len(self.indices))] if self.shuffle else self.indices).tolist()
        for step_index in range(self.step_count):
            start = step_index * self.local_batch_size
            includes_remainder = step_index == self.step_count - 1 and not self.drop_last
            yield indices[start : None if includes_remainder else start + self.local_batch_size]


def iterate_shard_batches(
    dataset: Any,
    description: str,
    batch_size: int,
    num_workers: int = 0,
    collate_fn: Callable[[list[Any]], Any] | None = None,
) -> Iterator[list[Tensor]]:
    """Yield the batches of this rank's shard of `dataset` in order, without MixUp, with a progress bar.

    Args:
        dataset: A map-style dataset.
        description: The label of the progress bar.
        batch_size: The number of images per batch.
        num_workers: The number of loader processes.
        collate_fn: Default: that of an Avalanche dataset, otherwise torch's.
    """
    if collate_fn is None and isinstance(dataset, AvalancheDataset):
        collate_fn = dataset.collate_fn
    collate_fn = collate_fn and partial(collate_unmixed, collate_fn)
    shard = Subset(dataset, distributed.get_shard_indices(len(dataset)))
    loader = DataLoader(shard, batch_size, num_workers=num_workers, collate_fn=collate_fn)
    yield from track_progress(loader, description)
