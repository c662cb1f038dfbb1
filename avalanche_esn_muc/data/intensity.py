"""Conversion of images to 8-bit RGB, and the intensity range of high-depth images.

A high-depth image has one channel of 16-bit, 32-bit or floating-point values. Its file does not say which values are
black and white: a 12-bit camera writes 16-bit files. A model therefore has one range for all such images.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

type Interval = tuple[float, float]
type IntensityRange = Interval | Literal["unchecked"] | None
"""See `Preprocessing.intensity_range`."""

STANDARD_RANGES = ((0, 1), *((0, 2**bit_count - 1) for bit_count in range(8, 17)))
MIN_CONTRAST = 1 / 16
"""An image has low contrast if it spans less than this fraction of the range, as 12-bit values do in 16 bits."""
MAX_LOW_CONTRAST_FRACTION = 0.1


class Extrema(NamedTuple):
    """Hold the smallest and largest finite value of a high-depth image."""

    low: float
    high: float
    is_float: bool

    @property
    def default_range(self) -> Interval:
        """The range that Pillow's conventions give to the data type."""
        return (0, 255) if self.is_float else (0, 65535)


def compute_extrema(image: Image.Image) -> Extrema | None:
    """Return the extrema of `image`, or None unless it is a high-depth image."""
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(image)
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    return Extrema(low, high, image.mode == "F")


def convert_to_rgb(image: Image.Image, intensity_range: IntensityRange = None) -> Image.Image:
    """Convert `image` to 8-bit RGB, scaling high-depth values and compositing transparent pixels onto white.

    `Image.convert` alone would clip high-depth values and expose the color of transparent pixels.

    Raises:
        ValueError: If `intensity_range` is None and a high-depth image does not fit the default range of its type.
    """
    if extrema := compute_extrema(image):
        low, high = intensity_range if isinstance(intensity_range, tuple) else extrema.default_range
        # A black image is black in every range that starts at 0.
        fits_range = low <= extrema.low and (extrema.high == 0 or high * MIN_CONTRAST < extrema.high <= high)
        if intensity_range is None and not fits_range:
            raise ValueError(
                f"the image has values in {format_interval(extrema[:2])}, and the model has no intensity range for "
                "them; train with --intensity-range LOW HIGH or Preprocessing(intensity_range=(low, high))"
            )
        # In the range (0, 65535), this equals a right shift by 8 bits.
        levels = (np.asarray(image, np.float64) - low) * 256 / (high - low)
        if extrema.is_float and not isinstance(intensity_range, tuple):
            levels = np.asarray(image)
        image = Image.fromarray(np.nan_to_num(levels).clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def infer_intensity_range(extrema: Sequence[Extrema]) -> Interval | None:
    """Return a range that contains all of `extrema`, or None if there are none.

    It is one of `STANDARD_RANGES` if the values span half of it, so that brightness agrees with 8-bit images.
    """
    if not extrema:
        return None
    low, high = _compute_union(extrema)
    for standard_low, standard_high in STANDARD_RANGES:
        if standard_low <= low and high <= standard_high and 2 * (high - low) >= standard_high:
            return standard_low, standard_high
    return low, high if high > low else low + 1


def check_extrema(extrema: Sequence[Extrema], intensity_range: Interval, min_contrast: float = MIN_CONTRAST) -> None:
    """Raise a `ValueError` if `intensity_range` would make the images with `extrema` black or white.

    Args:
        extrema: One entry per image.
        intensity_range: Values may exceed it by half its width, and are then clipped.
        min_contrast: The fraction of the range that all but `MAX_LOW_CONTRAST_FRACTION` of the images must span.
    """
    if not extrema:
        return
    (low, high), found = intensity_range, _compute_union(extrema)
    width, description = high - low, f"the intensity range {format_interval(intensity_range)}"
    if found[0] < low - width / 2 or found[1] > high + width / 2:
        raise ValueError(f"pixel values in {format_interval(found)} exceed {description}")
    low_contrast = [each for each in extrema if 0 < each.high - each.low < min_contrast * width]
    if len(low_contrast) > MAX_LOW_CONTRAST_FRACTION * len(extrema):
        raise ValueError(
            f"{len(low_contrast)} of {len(extrema)} high-depth images, with values in "
            f"{format_interval(_compute_union(low_contrast))}, have almost no contrast in {description}"
        )


def validate_interval(intensity_range: Sequence[float]) -> None:
    """Raise a `ValueError` unless `intensity_range` is a finite `(low, high)` with `low < high`."""
    if len(intensity_range) != 2 or not -math.inf < intensity_range[0] < intensity_range[1] < math.inf:
        raise ValueError(f"intensity_range must be a finite (low, high) with low < high, got {intensity_range}")


def format_interval(interval: Sequence[float]) -> str:
    """Return `interval` as `[low, high]`."""
    return f"[{interval[0]:g}, {interval[1]:g}]"


def _compute_union(extrema: Sequence[Extrema]) -> Interval:
    return min(each.low for each in extrema), max(each.high for each in extrema)
