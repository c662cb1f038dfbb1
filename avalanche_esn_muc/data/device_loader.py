"""Loaders that decode images once, keep them on the device as uint8, and transform whole batches there."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from avalanche_esn_muc.data.batch_transforms import BatchTransform, split_transform
from avalanche_esn_muc.data.batches import ShardedBatchSampler, iterate_shard_batches
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.avalanche_compat import detach_image_transforms
from avalanche_esn_muc.utils.device import copy_to_device
from avalanche_esn_muc.utils.progress import track_progress

MAX_BYTES = 2**29
READ_BATCH_SIZE = 32
DETERMINISM_SAMPLE_COUNT = 256

logger = logging.getLogger(__name__)


class BatchIndices(Protocol):
    """The dataset indices of each batch of an epoch."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Sequence[int]]: ...


@dataclass(frozen=True)
class DeviceImages:
    """A contiguous range of a dataset's images before their batch transform. Create it with `read_device_images`.

    Attributes:
        pixels: The images as uint8, shape [num_images, channels, height, width].
        labels: The other items of a sample, such as class ids and task labels, each of shape [num_images].
        transform: Its batch steps map `pixels` to the dataset's images.
        start_index: The dataset index of the first image.
    """

    pixels: Tensor
    labels: list[Tensor]
    transform: BatchTransform
    start_index: int

    def load_images(self, rows: Sequence[int]) -> Tensor:
        """Return the transformed images in `rows`, shape [len(rows), channels, height, width]."""
        return self.transform.apply_to_batch(self.pixels[copy_to_device(torch.tensor(rows), self.pixels.device)])


@dataclass(frozen=True)
class DeviceImageLoader:
    """A data loader over `images`."""

    images: DeviceImages
    batches: BatchIndices

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[Tensor]]:
        for indices in self.batches:
            rows = [index - self.images.start_index for index in indices]
            yield [self.images.load_images(rows), *(column[rows] for column in self.images.labels)]


def split_indices(indices: range, batch_size: int) -> list[range]:
    """Split `indices` into consecutive batches."""
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def create_device_loader(
    dataset: Any, sampler: ShardedBatchSampler, device: torch.device, num_workers: int = 0
) -> DeviceImageLoader | None:
    """Create a loader for several epochs over this rank's shard, or return None as `read_device_images` does."""
    shard = distributed.get_shard_indices(len(dataset))
    # Reading draws a seed for the workers, which must not shift the random values of the epochs.
    with torch.random.fork_rng([]):
        images = read_device_images(dataset, shard, device, num_workers, require_repeatable=True)
    return DeviceImageLoader(images, sampler) if images else None


def iterate_device_batches(
    dataset: Any, description: str, batch_size: int, device: torch.device, num_workers: int = 0
) -> Iterator[list[Tensor]]:
    """Yield the batches of this rank's shard of `dataset` in order, with the images on `device`."""
    shard = distributed.get_shard_indices(len(dataset))
    # Batched augmentation draws other random values, which would change the result of a seed and of a resumed run.
    if device_images := read_device_images(dataset, shard, device, num_workers, allow_random=False):
        yield from track_progress(DeviceImageLoader(device_images, split_indices(shard, batch_size)), description)
        return
    for images, *labels in iterate_shard_batches(dataset, description, batch_size, num_workers):
        yield [images.to(device), *labels]


def read_device_images(
    dataset: Any,
    indices: range,
    device: torch.device,
    num_workers: int = 0,
    *,
    require_repeatable: bool = False,
    allow_random: bool = True,
) -> DeviceImages | None:
    """Read the images at `indices`. Batches of the result have the distribution of those of a `DataLoader`.

    Images that the transform would enlarge keep their source size, and larger ones are resized as they are read.

    Args:
        dataset: Any dataset.
        indices: A range with step 1.
        device: Holds the pixels.
        num_workers: The number of decoding processes.
        require_repeatable: Whether a second read of the dataset must give the same pixels.
        allow_random: Whether the transform may be random.

    Returns:
        None unless `dataset` is an Avalanche dataset of 8-bit PIL images with the default `collate_fn`,
        `split_transform` supports its transforms, and the images have one size and total at most `MAX_BYTES`.
    """
    is_supported = indices and getattr(dataset, "collate_fn", None) is default_collate
    detached = detach_image_transforms(dataset) if is_supported else None
    if detached is None or not isinstance(first_image := detached[0][indices[0]][0], Image.Image):
        return None
    raw_dataset, transforms = detached
    reason = "the dataset has a transform without a batched equivalent"
    for resize_in_batches in (True, False):
        transform = split_transform(transforms, resize_in_batches=resize_in_batches)
        first_pixels = _convert_to_pixels(first_image, transform) if transform else None
        if transform is None or first_pixels is None or (resize_in_batches and _is_shrunk(first_pixels, transform)):
            continue
        if not (allow_random or transform.is_deterministic):
            return None
        if first_pixels.nbytes * len(indices) > MAX_BYTES:
            reason = f"the images exceed {MAX_BYTES} bytes"
            continue
        pixel_dataset = _PixelDataset(raw_dataset, indices, transform)
        samples = _read_samples(pixel_dataset, first_pixels.shape, num_workers)
        if samples is None:
            reason = "the images differ in size or mode, or a label is not a number"
            continue
        pixels, labels = samples
        if require_repeatable and not _is_repeatable(pixel_dataset, pixels):
            reason = "the wrapped dataset augments its images"
            break
        return DeviceImages(torch.from_numpy(pixels).to(device), labels, transform, indices.start)
    _log_fallback(reason)
    return None


@cache
def _log_fallback(reason: str) -> None:
    logger.info("Images are transformed one at a time, because %s", reason)


def _convert_to_pixels(image: Any, transform: BatchTransform) -> np.ndarray | None:
    """Apply the image steps. Return uint8 [channels, height, width], or None unless that is an RGB or L PIL image."""
    if not isinstance(image, Image.Image):
        return None
    image = transform.apply_to_image(image)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1) if image.mode in ("RGB", "L") else None


def _is_shrunk(pixels: np.ndarray, transform: BatchTransform) -> bool:
    with torch.random.fork_rng([]):
        height, width = transform.apply_to_batch(torch.tensor(pixels)[None]).shape[2:]
    return bool(height < pixels.shape[1] or width < pixels.shape[2])


@dataclass(frozen=True)
class _PixelDataset(Dataset[tuple[np.ndarray | None, Sequence[Any]]]):
    """The pixels and labels of `dataset` at `indices`, after the image steps of `transform`."""

    dataset: Any
    indices: range
    transform: BatchTransform

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, row: int) -> tuple[np.ndarray | None, Sequence[Any]]:
        image, *labels = self.dataset[self.indices[row]]
        return _convert_to_pixels(image, self.transform), labels


def _read_samples(
    dataset: _PixelDataset, shape: tuple[int, ...], num_workers: int
) -> tuple[np.ndarray, list[Tensor]] | None:
    """Return the pixels and label columns, or None unless all images have `shape` and all labels are tensors."""
    loader = DataLoader(dataset, READ_BATCH_SIZE, num_workers=num_workers, collate_fn=list)
    pixels, label_rows = np.empty((len(dataset), *shape), np.uint8), list[Any]()
    for image, labels in chain.from_iterable(track_progress(loader, "Reading images")):
        if image is None or image.shape != shape:
            return None
        pixels[len(label_rows)] = image
        label_rows.append(labels)
    columns = default_collate(label_rows)
    return (pixels, columns) if all(isinstance(column, Tensor) for column in columns) else None


def _is_repeatable(dataset: _PixelDataset, pixels: np.ndarray) -> bool:
    for row in range(0, len(dataset), max(1, len(dataset) // DETERMINISM_SAMPLE_COUNT)):
        image, _ = dataset[row]
        if image is None or not np.array_equal(image, pixels[row]):
            return False
    return True
