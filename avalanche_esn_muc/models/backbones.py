"""Loading of pretrained timm networks at a given resolution, and the preprocessing that they require."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from timm.data.config import resolve_model_data_config
from timm.models import get_model_input_config, parse_model_name
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from avalanche_esn_muc.data.preprocessing import Preprocessing
from avalanche_esn_muc.utils.hashing import hash_weights

PAPER_BACKBONE = "vit_base_patch16_224.augreg_in21k_ft_in1k"

type ImageSize = int | tuple[int, int]
"""The side of a square image, or (height, width), in pixels."""


class PretrainedWeightsId(NamedTuple):
    """The identity of a backbone that was loaded by name."""

    name: str
    """The timm name. The path of a local checkpoint is absolute."""
    fingerprint: str
    """The hash of the checkpoint's weights."""
    resized_fingerprint: str
    """The hash after `set_input_size`. It is never stored, because interpolation may round differently elsewhere."""


class FrozenBackbone(NamedTuple):
    """The result of `load_frozen_backbone`."""

    network: Any
    weights_id: PretrainedWeightsId | None
    """None unless the network was loaded by name."""
    preprocessing: Preprocessing


def load_frozen_backbone(
    backbone: str | nn.Module,
    image_size: ImageSize | None = None,
    preprocessing: Preprocessing | None = None,
    *,
    vit_only: bool = False,
) -> FrozenBackbone:
    """Load a backbone, freeze it, set it to eval mode and adapt it to the input resolution.

    Args:
        backbone: The timm name of a pretrained network, or a timm network, which is frozen in place. If it must be
            adapted to another resolution, a copy is returned.
        image_size: The resolution, with the normalization of the pretrained weights. Default: that of `backbone`.
        preprocessing: The resolution and the normalization, as an alternative to `image_size`.
        vit_only: Whether to raise `ValueError` unless the network is a timm `VisionTransformer`.
    """
    if image_size is not None and preprocessing is not None:
        raise ValueError(f"pass either image_size or preprocessing, got {image_size=} and size={preprocessing.size}")
    if isinstance(backbone, str):
        backbone = _resolve_local_path(backbone)
        network = _load_pretrained(backbone, vit_only)
    else:
        _check_architecture(backbone, vit_only)
        network = backbone
    network.requires_grad_(False).eval()
    preprocessing = preprocessing or resolve_preprocessing(network)
    if image_size is not None:
        height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
        preprocessing = replace(preprocessing, size=(height, width))
    resized_network = _resize_network(network, preprocessing.size)
    weights_id = None
    if isinstance(backbone, str):
        fingerprint = hash_weights(network)
        resized_fingerprint = fingerprint if resized_network is network else hash_weights(resized_network)
        weights_id = PretrainedWeightsId(backbone, fingerprint, resized_fingerprint)
    return FrozenBackbone(resized_network, weights_id, preprocessing)


def get_fixed_input_size(network: Any) -> tuple[int, int] | None:
    """Return the (height, width) that `network` requires until its `set_input_size` is called, or None."""
    if not hasattr(network, "set_input_size") or getattr(network, "dynamic_img_size", False):
        return None
    return get_input_shape(network)[1:]


def get_input_shape(network: Any) -> tuple[int, int, int]:
    """Return the (channels, height, width) for which `network` is configured."""
    channel_count, *size = get_model_input_config(network)["input_size"]
    # The configuration is missing if the network was not created by `timm.create_model`.
    height, width = getattr(getattr(network, "patch_embed", None), "img_size", None) or size
    return channel_count, height, width


def resolve_preprocessing(network: nn.Module) -> Preprocessing:
    """Return the preprocessing with the input size of `network` and the normalization of its pretrained weights."""
    config, (channel_count, height, width) = resolve_model_data_config(network), get_input_shape(network)
    mean, std = (tuple(config[key][:channel_count]) for key in ("mean", "std"))
    return Preprocessing(size=(height, width), mean=mean, std=std, crop="resized")


def check_input(network: nn.Module, images: Tensor) -> None:
    """Raise `ValueError` unless the batch `images` is floating point and has a shape that `network` accepts."""
    image_shape = tuple(images.shape[1:])
    expected_shape = (get_input_shape(network)[0], *(get_fixed_input_size(network) or image_shape[-2:]))
    if image_shape != expected_shape or not images.is_floating_point():
        raise ValueError(
            f"the backbone requires normalized float images of shape {expected_shape}, got shape {image_shape} "
            f"and dtype {images.dtype}. Pass the model's transforms to the benchmark:\n"
            "    SplitCIFAR100(10, train_transform=model.train_transform, eval_transform=model.eval_transform)"
        )


def _check_architecture(network: nn.Module, vit_only: bool) -> None:
    if vit_only and not isinstance(network, VisionTransformer):
        raise ValueError(
            "prompts require a timm VisionTransformer, whose blocks accept tokens that have no position in the image, "
            f"got {type(network).__name__}"
        )
    if not all(hasattr(network, name) for name in ("forward_features", "forward_head", "num_features")):
        raise ValueError(
            "backbone must be a timm name, or a network with timm's forward_features, forward_head and num_features, "
            f"got {type(network).__name__}"
        )


def _resolve_local_path(name: str) -> str:
    """Make the path of a local checkpoint absolute, so that a saved model opens from any working directory."""
    source, path = parse_model_name(name)
    return f"{source}:{Path(path).expanduser().resolve()}" if source == "local-dir" else name


def _load_pretrained(name: str, vit_only: bool) -> Any:
    try:
        if vit_only:
            # Check the architecture before downloading its weights.
            with torch.device("meta"):
                _check_architecture(timm.create_model(name), vit_only)
        return timm.create_model(name, pretrained=True, num_classes=0)
    # timm, the Hugging Face client, its HTTP library and safetensors have no common base class of errors.
    except Exception as error:
        raise ValueError(f"timm cannot load the backbone {name!r}: {error}") from error


def _resize_network(network: Any, size: tuple[int, int]) -> Any:
    """Return a copy of `network` with position embeddings that are interpolated to `size`, if it needs one."""
    if tuple(size) == get_input_shape(network)[1:]:
        return network
    patch_embed = getattr(network, "patch_embed", None)
    patch_size, pads_images = getattr(patch_embed, "patch_size", None), getattr(patch_embed, "dynamic_img_pad", False)
    # The patch embedding would drop the remaining rows and columns of pixels.
    if isinstance(patch_size, tuple) and not pads_images and (size[0] % patch_size[0] or size[1] % patch_size[1]):
        raise ValueError(f"the image size must be a multiple of the backbone's patch size {patch_size}, got {size}")
    if get_fixed_input_size(network) is None:
        return network
    resized_network = deepcopy(network)
    resized_network.set_input_size(img_size=tuple(size))
    return resized_network.requires_grad_(False).eval()
