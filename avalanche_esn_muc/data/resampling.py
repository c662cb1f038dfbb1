"""Pillow's resizing as two matrix products on a batch, on any device.

The weights and the rounding are Pillow's, so an enlarged batch equals its images enlarged one at a time, byte for byte.
When an image shrinks, Pillow may take the axes in the other order, which rounds differently.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

WEIGHT_SCALE = 2**22
"""Pillow rounds its weights to multiples of the inverse of this."""


def _evaluate_bicubic(distance: Tensor) -> Tensor:
    inner = (1.5 * distance - 2.5) * distance * distance + 1
    outer = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return inner.where(distance < 1, outer.where(distance < 2, 0))


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bicubic": _evaluate_bicubic,
    "bilinear": lambda distance: (1 - distance).clamp(min=0),
}


def resize_crops(pixels: Tensor, boxes: Tensor, size: Sequence[int], interpolation: str) -> Tensor:
    """Crop each image to its box and resize the crop.

    Args:
        pixels: Bytes, shape [batch_size, channels, height, width].
        boxes: Top, left, height and width in pixels, shape [batch_size or 1, 4], on the device of `pixels`.
        size: The output's height and width.
        interpolation: A key of `FILTERS`.

    Returns:
        Bytes, shape [batch_size, channels, *size].
    """
    # The sums are exact in float64. MPS lacks that type, and there a few values differ by 1.
    dtype = torch.float32 if pixels.is_mps else torch.float64
    top, left, height, width = boxes.to(dtype).unbind(dim=1)
    horizontal = _compute_weights(left, width, pixels.shape[3], size[1], interpolation)
    vertical = _compute_weights(top, height, pixels.shape[2], size[0], interpolation)
    rows = _round_to_bytes(pixels.to(dtype) @ horizontal.mT[:, None])
    return _round_to_bytes(vertical[:, None] @ rows).to(torch.uint8)


def _compute_weights(start: Tensor, length: Tensor, input_size: int, output_size: int, interpolation: str) -> Tensor:
    """Return the [box_count, output_size, input_size] weights along one axis, from [box_count] ranges."""
    start, length = start[:, None, None], length[:, None, None]
    scale = length / output_size
    positions = torch.arange(input_size, device=start.device) - start
    centers = (torch.arange(output_size, device=start.device)[:, None] + 0.5) * scale
    weights = FILTERS[interpolation]((positions - centers + 0.5).abs() / scale.clamp(min=1))
    weights = weights * ((positions >= 0) & (positions < length))
    weights = weights / weights.sum(dim=2, keepdim=True)
    return (weights * WEIGHT_SCALE + 0.5 * weights.sign()).trunc() / WEIGHT_SCALE


def _round_to_bytes(values: Tensor) -> Tensor:
    return values.add_(0.5).floor_().clamp_(0, 255)
