"""Conversion of images to the normalized tensors that a network takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

from avalanche_esn_muc.data.intensity import IntensityRange, convert_to_rgb, validate_interval
from avalanche_esn_muc.utils.device import copy_to_device

BICUBIC = transforms.InterpolationMode.BICUBIC

# The keys belong to the format of model.json, and must not change when a field is renamed.
_FIELD_NAMES_BY_JSON_KEY = {
    "size": "size",
    "mean": "mean",
    "std": "std",
    "crop": "crop",
    "brightness": "brightness",
    "resize": "resize",
    "flip": "flip",
    "intensity_range": "intensity_range",
}


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Specify the input size, normalization and training augmentation of a model."""

    size: tuple[int, int]
    """Height and width in pixels. Unless `resize` is given, the whole image is resized to it, bicubically."""
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    """Subtracted from each channel, whose values are in [0, 1]. A single value selects grayscale input."""
    std: tuple[float, ...] = (0.25, 0.25, 0.25)
    """The divisor of each channel, applied after `mean`."""
    crop: Literal["padded", "resized"] = "padded"
    """The training crop: `RandomCrop` with padding `min(size) // 8`, or `RandomResizedCrop`."""
    brightness: float = 0.0
    """The maximum relative change of brightness in training."""
    resize: int | None = None
    """If given, evaluation resizes the shorter side to this many pixels and takes a center crop of `size`."""
    flip: bool = True
    """Whether training mirrors half of the images horizontally, as the papers do."""
    intensity_range: IntensityRange = None
    """The values `(low, high)` that are black and white in 16-bit, 32-bit and floating-point grayscale images.

    None assumes (0, 65535) for integers and (0, 255) for floats, and rejects an image that exceeds that range or stays
    in its lowest sixteenth. "unchecked" assumes the same without rejecting any, as models of format 1 do.
    """

    def __post_init__(self) -> None:
        if len(self.size) != 2 or min(self.size) < 1:
            raise ValueError(f"size must be a positive (height, width) in pixels, got {self.size}")
        if len(self.mean) not in (1, 3):
            raise ValueError(f"mean must have 1 or 3 values, got {self.mean}")
        if len(self.std) != len(self.mean) or min(self.std) <= 0:
            raise ValueError(f"std must have len(mean)={len(self.mean)} positive values, got {self.std}")
        if self.crop not in ("padded", "resized"):
            raise ValueError(f"crop must be 'padded' or 'resized', got {self.crop!r}")
        if self.brightness < 0:
            raise ValueError(f"brightness must be non-negative, got {self.brightness}")
        if self.resize is not None and self.resize < max(self.size):
            raise ValueError(f"resize must be at least max(size)={max(self.size)}, got {self.resize}")
        if self.intensity_range is not None and self.intensity_range != "unchecked":
            validate_interval(self.intensity_range)
            object.__setattr__(self, "intensity_range", tuple(map(float, self.intensity_range)))

    def to_json(self) -> dict[str, Any]:
        """Return the `preprocessing` entry of model.json."""
        return {key: getattr(self, field_name) for key, field_name in _FIELD_NAMES_BY_JSON_KEY.items()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Create an instance from the result of `to_json`. Missing keys take the values that format 1 implies."""
        if unknown_keys := sorted(set(values) - set(_FIELD_NAMES_BY_JSON_KEY)):
            raise ValueError(f"preprocessing takes the keys {list(_FIELD_NAMES_BY_JSON_KEY)}, got {unknown_keys}")
        fields: dict[str, Any] = {
            _FIELD_NAMES_BY_JSON_KEY[key]: tuple(value) if isinstance(value, list) else value
            for key, value in values.items()
        }
        fields.setdefault("intensity_range", "unchecked")
        return cls(**fields)

    @property
    def eval_transform(self) -> ImageTransform:
        """The deterministic transform for evaluation and prediction."""
        if self.resize is None:
            return ImageTransform(self, transforms.Resize(self.size, BICUBIC))
        steps = [transforms.Resize(self.resize, BICUBIC), transforms.CenterCrop(self.size)]
        return ImageTransform(self, transforms.Compose(steps))

    @property
    def train_transform(self) -> ImageTransform:
        """The transform for training, with random augmentation."""
        if self.crop == "resized":
            crop = [transforms.RandomResizedCrop(self.size, interpolation=BICUBIC)]
        else:
            crop = [self.eval_transform.geometry, transforms.RandomCrop(self.size, padding=min(self.size) // 8)]
        flip = [transforms.RandomHorizontalFlip()] if self.flip else []
        jitter = [transforms.ColorJitter(self.brightness)] if self.brightness else []
        return ImageTransform(self, transforms.Compose([*crop, *flip, *jitter]))


SMALL_IMAGES = Preprocessing(size=(32, 32))
"""The preprocessing of `MUCModel()`."""
VIT_IMAGES = Preprocessing(size=(224, 224), std=(0.5, 0.5, 0.5), crop="resized")
"""The preprocessing of `ESNModel()`."""


@dataclass(frozen=True)
class ImageTransform:
    """Map a PIL image, a [C, H, W] tensor or an [H, W, C] array to a normalized [C, H, W] tensor."""

    preprocessing: Preprocessing
    """The source of the channel count and the normalization."""
    geometry: Callable[[Image.Image], Image.Image]
    """The resizing and augmentation, applied before normalization."""

    def __call__(self, image: Image.Image | Tensor | np.ndarray) -> Tensor:
        pixels = np.atleast_3d(np.asarray(self.geometry(self.to_pil_image(image)))).transpose(2, 0, 1)
        return normalize_pixels(torch.from_numpy(pixels.astype(np.float32, order="C")), self.preprocessing)

    def to_pil_image(self, image: Image.Image | Tensor | np.ndarray) -> Image.Image:
        """Convert `image` to an 8-bit PIL image with the model's number of channels."""
        pil_image = image if isinstance(image, Image.Image) else _convert_pixels_to_pil(image)
        rgb_image = convert_to_rgb(pil_image, self.preprocessing.intensity_range)
        return rgb_image if len(self.preprocessing.mean) == 3 else rgb_image.convert("L")


def normalize_pixels(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Apply the `mean` and `std` of `preprocessing`.

    Args:
        pixels: Values in [0, 255], shape [..., C, H, W]. A float32 tensor is modified in place.
        preprocessing: The source of the normalization constants.

    Returns:
        A float32 tensor of the same shape.
    """
    mean, std = copy_to_device(255 * torch.tensor([preprocessing.mean, preprocessing.std]), pixels.device)
    return pixels.float().sub_(mean[:, None, None]).div_(std[:, None, None])


def _convert_pixels_to_pil(pixels: Tensor | np.ndarray) -> Image.Image:
    if torch.as_tensor(pixels).is_floating_point() and not 0 <= pixels.min() <= pixels.max() <= 1:
        raise ValueError(
            "the model's transforms take raw pixels (uint8, or floats in [0, 1]), "
            f"got floats in [{float(pixels.min()):.3g}, {float(pixels.max()):.3g}]"
        )
    image: Image.Image = transforms.functional.to_pil_image(pixels)
    return image
