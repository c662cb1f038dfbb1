"""Fixed views of a dataset's images with their cache keys, and batches that load the images only on access."""

from abc import ABC, abstractmethod
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor
from torch.utils.data import Dataset

from avalanche_esn_muc.data.batches import iterate_shard_batches
from avalanche_esn_muc.data.device_loader import READ_BATCH_SIZE, BatchIndices, DeviceImages, read_device_images
from avalanche_esn_muc.data.samples import has_custom_collate
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.hashing import hash_rows
from avalanche_esn_muc.utils.rng import fork_seeded_rng


class ImageView(ABC):
    """A contiguous range of a dataset's images, with one fixed outcome of its transforms.

    Attributes:
        keys: The cache key of each image.
        labels: The other items of a sample, such as class ids and task labels, each of shape [num_images].
        start_index: The dataset index of the first image.
    """

    keys: list[str]
    labels: list[Tensor]
    start_index: int = 0

    @abstractmethod
    def load_images(self, rows: Sequence[int]) -> Tensor:
        """Return the images in `rows`, shape [len(rows), channels, height, width]."""

    def create_batch(self, indices: Sequence[int]) -> Sequence[Any]:
        """Create the minibatch of the images with the dataset `indices`."""
        return LazyBatch.from_view(self, indices)

    def compute_loaded_keys(self, rows: Sequence[int], images: Tensor) -> list[str]:
        """Return the keys of `images`, which is a result of `load_images(rows)`."""
        return [self.keys[row] for row in rows]


class TensorView(ImageView):
    """A batch of transformed images, keyed by their values."""

    def __init__(self, images: Tensor) -> None:
        self.images, self.keys, self.labels = images, hash_rows(images), []

    def load_images(self, rows: Sequence[int]) -> Tensor:
        return self.images[list(rows)]


class SourceView(ImageView):
    """Images keyed by their bytes and their deterministic batch transform, which runs only on a cache miss."""

    def __init__(self, images: DeviceImages) -> None:
        self.images, self.labels, self.start_index = images, images.labels, images.start_index
        self.keys = hash_rows(images.pixels, context=images.transform.describe_batch_steps())

    def load_images(self, rows: Sequence[int]) -> Tensor:
        return self.images.load_images(rows)


class SeededView(ImageView):
    """This rank's shard of any dataset, keyed by the transformed images. Construction reads the shard once.

    Args:
        dataset: The dataset.
        seed: Seeds, with the index of an image, its random transforms.
        consume_batch: Called with each batch of that pass.
        num_workers: The number of loader processes for that pass.
    """

    def __init__(
        self,
        dataset: AvalancheDataset,
        seed: Sequence[int],
        consume_batch: Callable[[ImageView], None] | None,
        num_workers: int,
    ) -> None:
        self.dataset, self.collate_fn = _SeededDataset(dataset, seed), dataset.collate_fn
        self.has_custom_collate = has_custom_collate(dataset)
        self.keys, self.start_index = [], distributed.get_shard_indices(len(dataset)).start
        label_rows: list[tuple[Any, ...]] = []
        for images, *columns in iterate_shard_batches(
            self.dataset, "Encoding", READ_BATCH_SIZE, num_workers, self.collate_fn
        ):
            batch = TensorView(images)
            self.keys += batch.keys
            if consume_batch:
                consume_batch(batch)
            # Stored as Python values, because small long-lived tensors would fragment the heap.
            label_rows += zip(*(column.tolist() for column in columns), strict=True)
        self.labels = [torch.tensor(column) for column in zip(*label_rows, strict=True)]

    def load_images(self, rows: Sequence[int]) -> Tensor:
        images: Tensor = self.collate_fn([self.dataset[self.start_index + row] for row in rows])[0]
        return images

    def create_batch(self, indices: Sequence[int]) -> Sequence[Any]:
        if not self.has_custom_collate:
            return super().create_batch(indices)
        # The function may reorder or mix the samples, so neither `keys` nor `labels` can be indexed by row.
        return list(self.collate_fn([self.dataset[index] for index in indices]))

    def compute_loaded_keys(self, rows: Sequence[int], images: Tensor) -> list[str]:
        # A transform with a private generator may produce different pixels on each load.
        return hash_rows(images)


@dataclass(frozen=True)
class _SeededDataset(Dataset[Any]):
    dataset: AvalancheDataset
    seed: Sequence[int]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        with fork_seeded_rng(*self.seed, index):
            return self.dataset[index]


def create_view(
    dataset: AvalancheDataset,
    seed: Sequence[int],
    device: torch.device,
    consume_images: Callable[[ImageView], None] | None = None,
    num_workers: int = 0,
) -> ImageView:
    """Read this rank's shard of `dataset` as a `SourceView` if possible, and otherwise as a `SeededView`.

    Args:
        dataset: The dataset.
        seed: Seeds, with the index of an image, its random transforms.
        device: Holds the pixels of a `SourceView`.
        consume_images: Called with views that together contain every image, while loading those is cheap.
        num_workers: The number of loader processes.
    """
    shard = distributed.get_shard_indices(len(dataset))
    images = read_device_images(dataset, shard, device, num_workers, allow_random=False)
    if images is None:
        return SeededView(dataset, seed, consume_images, num_workers)
    view = SourceView(images)
    if consume_images:
        consume_images(view)
    return view


class LazyBatch(UserList[Any]):
    """An Avalanche minibatch whose images, item 0, are loaded on first access. Create it with `from_view`."""

    view: ImageView
    rows: list[int]
    _loaded_images: Tensor | None = None

    @classmethod
    def from_view(cls, view: ImageView, indices: Sequence[int]) -> Self:
        """Create the batch of the images of `view` with the dataset `indices`."""
        rows = [index - view.start_index for index in indices]
        batch = cls([None, *(column[rows] for column in view.labels)])
        batch.view, batch.rows = view, rows
        return batch

    @property
    def is_materialized(self) -> bool:
        """Whether the images have been loaded or assigned."""
        return self.data[0] is not None

    def has_original_images(self) -> bool:
        """Return whether the images are still those of `view`, which a plugin may have modified or replaced."""
        return not self.is_materialized or (self._loaded_images is not None and self._loaded_images.equal(self.data[0]))

    def __getitem__(self, index: Any) -> Any:
        requested_indices = range(len(self))[index]
        requests_images = 0 in requested_indices if isinstance(requested_indices, range) else requested_indices == 0
        if requests_images and not self.is_materialized:
            self._loaded_images = self.view.load_images(self.rows).to(self.data[1].device)
            self.data[0] = self._loaded_images.clone()
        return self.data[index]


@dataclass
class LazyBatchLoader:
    """A loader of `LazyBatch` objects. An epoch loads no images, unless the dataset has a custom `collate_fn`.

    Attributes:
        views: Epoch e uses `views[e % len(views)]`.
        batches: Yields the dataset indices of each batch.
        epoch_index: The current epoch, which the strategy sets.
    """

    views: Sequence[ImageView]
    batches: BatchIndices
    epoch_index: int = 0

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Sequence[Any]]:
        view = self.views[self.epoch_index % len(self.views)]
        return map(view.create_batch, self.batches)
