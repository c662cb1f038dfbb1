"""Per-image transforms, reimplemented as operations on a batch of bytes on any device.

Random values are drawn on the CPU, so that a seed gives the same augmentation on every device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms as v1
from torchvision.transforms import v2

from avalanche_esn_muc.data.preprocessing import ImageTransform, normalize_pixels
from avalanche_esn_muc.data.resampling import FILTERS, resize_crops
from avalanche_esn_muc.utils.device import copy_to_device

DETERMINISTIC_TRANSFORMS = (v1.Resize, v2.Resize, v1.CenterCrop, v2.CenterCrop, v1.Grayscale, v2.Grayscale)
RESIZING_TRANSFORMS = (v1.Resize, v2.Resize, v1.RandomResizedCrop, v2.RandomResizedCrop)
TO_TENSOR_TRANSFORMS = (v1.ToTensor, v2.ToTensor, v2.ToImage)
CROP_ATTEMPT_COUNT = 10
"""`RandomResizedCrop` takes the first of this many random boxes that fits the image."""


@dataclass(frozen=True)
class BatchTransform:
    """A chain of transforms, split into steps on one PIL image and steps on a batch of the resulting bytes."""

    image_steps: Sequence[Callable[[Any], Any]]
    batch_steps: Sequence[partial[Tensor]]

    @property
    def is_deterministic(self) -> bool:
        return not any(step.func in _RANDOM_STEPS for step in self.batch_steps)

    def describe_batch_steps(self) -> str:
        """Return a text that is equal for two transforms only if their batch steps are."""
        return repr([(step.func.__name__, step.keywords) for step in self.batch_steps])

    def apply_to_image(self, image: Image.Image) -> Image.Image:
        return reduce(lambda result, step: step(result), self.image_steps, image)

    def apply_to_batch(self, pixels: Tensor) -> Tensor:
        """Map bytes of shape [batch_size, channels, height, width] to the model's input."""
        return reduce(lambda result, step: step(result), self.batch_steps, pixels).contiguous()


def split_transform(chain: Sequence[Any], *, resize_in_batches: bool) -> BatchTransform | None:
    """Split `chain`, or return None unless each transform has an equivalent batch step.

    Types must match exactly, since a subclass may behave differently.

    Args:
        chain: Transforms, in the order of application.
        resize_in_batches: Make the leading resizing and cropping batch steps, which needs images of one size.
    """
    image_steps: list[Any] = []
    last_steps: list[partial[Tensor]] = []
    if len(chain) == 1 and type(transform := chain[0]) is ImageTransform:
        image_steps, on_bytes, on_tensors = [transform.to_pil_image], list(_flatten([transform.geometry])), []
        last_steps = [partial(normalize_pixels, preprocessing=transform.preprocessing)]
    else:
        transforms = list(_flatten(chain))
        split_index = next((index for index, each in enumerate(transforms) if type(each) in TO_TENSOR_TRANSFORMS), None)
        if split_index is None:
            return None
        on_bytes, on_tensors = transforms[:split_index], transforms[split_index:]
    if not resize_in_batches:
        while on_bytes and type(on_bytes[0]) in DETERMINISTIC_TRANSFORMS:
            image_steps.append(on_bytes.pop(0))
        if any(type(each) in RESIZING_TRANSFORMS for each in on_bytes):
            return None
    steps = [*map(_convert_pil_transform, on_bytes), *map(_convert_transform, on_tensors), *last_steps]
    return None if None in steps else BatchTransform(image_steps, [step for step in steps if step])


def _flatten(chain: Sequence[Any]) -> Iterator[Any]:
    for transform in chain:
        yield from _flatten(transform.transforms) if type(transform) in (v1.Compose, v2.Compose) else [transform]


def _convert_pil_transform(transform: Any) -> partial[Tensor] | None:
    """Return the batch step of a transform that receives a PIL image, on which torchvision rounds as Pillow does."""
    kind = type(transform)
    if kind in RESIZING_TRANSFORMS:
        options = {"size": transform.size, "interpolation": getattr(transform.interpolation, "value", None)}
        if options["interpolation"] not in FILTERS:
            return None
        if kind in (v1.Resize, v2.Resize):
            return partial(_resize, **options) if transform.max_size is None else None
        return partial(_crop_and_resize_randomly, scale=transform.scale, ratio=transform.ratio, **options)
    if kind in (v1.ColorJitter, v2.ColorJitter) and not (transform.contrast or transform.saturation or transform.hue):
        return partial(_jitter_brightness, bounds=transform.brightness or (1, 1))
    return _convert_transform(transform)


def _convert_transform(transform: Any) -> partial[Tensor] | None:
    """Return the batch step of a transform that has the same result on PIL images and on tensors."""
    kind = type(transform)
    if kind in (v1.RandomCrop, v2.RandomCrop) and not transform.pad_if_needed and transform.fill == 0:
        options = {"size": transform.size, "padding": _get_padding(transform), "mode": transform.padding_mode}
        return partial(_crop_randomly, **options)
    if kind in (v1.CenterCrop, v2.CenterCrop):
        return partial(v2.functional.center_crop, output_size=transform.size)
    if kind in (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip):
        return partial(_flip_randomly, probability=transform.p)
    if kind in (v1.Normalize, v2.Normalize):
        mean, std = (torch.as_tensor(values).flatten().tolist() for values in (transform.mean, transform.std))
        return partial(_normalize, mean=mean, std=std)
    if kind in (v1.ToTensor, v2.ToTensor):
        return partial(torch.div, other=255)
    if kind in (v2.ToImage, v2.ToPureTensor):
        return partial(torch.as_tensor)
    if kind is v2.ToDtype and isinstance(transform.dtype, torch.dtype):
        return partial(v2.functional.to_dtype, dtype=transform.dtype, scale=transform.scale)
    return None


def _get_padding(crop: Any) -> Any:
    """Return the padding in the order of `pad`. The v2 transform stores it as left, right, top, bottom."""
    if not crop.padding:
        return 0
    return [crop.padding[side] for side in (0, 2, 1, 3)] if isinstance(crop, v2.RandomCrop) else crop.padding


def _resize(pixels: Tensor, size: int | Sequence[int], interpolation: str) -> Tensor:
    source_size = list(pixels.shape[2:])
    output_size = [size] if isinstance(size, int) else list(size)
    if len(output_size) == 1:
        output_size = [int(output_size[0] * length / min(source_size)) for length in source_size]
    if output_size == source_size:
        return pixels
    box = copy_to_device(torch.tensor([[0, 0, *source_size]]), pixels.device)
    return resize_crops(pixels, box, output_size, interpolation)


def _crop_and_resize_randomly(
    pixels: Tensor, size: Sequence[int], scale: Sequence[float], ratio: Sequence[float], interpolation: str
) -> Tensor:
    boxes = sample_crop_boxes(len(pixels), pixels.shape[2:], scale, ratio)
    return resize_crops(pixels, copy_to_device(boxes, pixels.device), size, interpolation)


def sample_crop_boxes(count: int, size: Sequence[int], scale: Sequence[float], ratio: Sequence[float]) -> Tensor:
    """Draw [count, 4] boxes (top, left, height, width) from the distribution of `RandomResizedCrop`."""
    height, width = size
    areas = height * width * torch.empty(count, CROP_ATTEMPT_COUNT).uniform_(*scale)
    aspect_ratios = torch.empty(count, CROP_ATTEMPT_COUNT).uniform_(*map(math.log, ratio)).exp()
    attempts = torch.stack([areas / aspect_ratios, areas * aspect_ratios], dim=2).sqrt().round()
    limits = torch.tensor([height, width])
    fits = ((attempts > 0) & (attempts <= limits)).all(dim=2)
    has_fit, first_fit = fits.max(dim=1)
    # If no attempt fits, the box is the largest central one with a permitted aspect ratio.
    fallback = torch.tensor([min(height, round(width / min(ratio))), min(width, round(height * max(ratio)))])
    sizes = attempts[torch.arange(count), first_fit].long().where(has_fit[:, None], fallback)
    corners = (torch.rand(count, 2, dtype=torch.float64) * (limits - sizes + 1)).long()
    return torch.cat([corners.where(has_fit[:, None], (limits - sizes) // 2), sizes], dim=1)


def _crop_randomly(images: Tensor, size: Sequence[int], padding: Any, mode: str) -> Tensor:
    padded = v2.functional.pad(images, padding, padding_mode=mode)
    windows: Tensor = padded.unfold(2, size[0], 1).unfold(3, size[1], 1)
    top, left = (copy_to_device(torch.randint(count, (len(images),)), images.device) for count in windows.shape[2:4])
    return windows[torch.arange(len(images), device=images.device), :, top, left]


def _flip_randomly(images: Tensor, probability: float) -> Tensor:
    return images.flip(3).where(copy_to_device(torch.rand(len(images), 1, 1, 1) < probability, images.device), images)


def _jitter_brightness(pixels: Tensor, bounds: Sequence[float]) -> Tensor:
    factors = copy_to_device(torch.empty(len(pixels), 1, 1, 1).uniform_(*bounds), pixels.device)
    return (pixels * factors + 0.5).clamp_(max=255).to(torch.uint8)


def _normalize(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    shift, scale = (copy_to_device(torch.tensor(values), images.device).view(-1, 1, 1) for values in (mean, std))
    return (images - shift) / scale


_RANDOM_STEPS = (_crop_and_resize_randomly, _crop_randomly, _flip_randomly, _jitter_brightness)
