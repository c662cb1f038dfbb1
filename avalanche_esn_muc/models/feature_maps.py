"""The features of any timm network as a set of tokens, through `forward_features` and `forward_head`."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_esn_muc.models.backbones import get_input_shape


def flatten_feature_map(network: Any, features: Tensor) -> Tensor:
    """Convert a result of `network.forward_features` to shape [batch_size, num_tokens, embed_dim]."""
    if features.ndim == 3:
        return features
    return features.flatten(1, 2) if getattr(network, "output_fmt", None) == "NHWC" else features.flatten(2).mT


def pool_feature_map(network: Any, features: Tensor) -> Tensor:
    """Pool a result of `network.forward_features` as the network's classifier does, to shape [batch_size, embed_dim].

    If the classifier has a hidden layer of another width, as in MobileNetV3, or no pooling, the tokens are averaged.
    """
    pooled_feature: Tensor = network.forward_head(features, pre_logits=True)
    if pooled_feature.shape[1:] == (network.num_features,):
        return pooled_feature
    return flatten_feature_map(network, features).mean(dim=1)


@torch.no_grad()
def check_feature_map(network: Any, size: tuple[int, int]) -> None:
    """Run one image of (height, width) `size`, and raise `ValueError` unless the result is a single feature map."""
    name, images = type(network).__name__, next(network.parameters()).new_zeros(1, get_input_shape(network)[0], *size)
    try:
        features = network.forward_features(images)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the backbone {name} does not accept the image size {size}: {error}") from error
    if not isinstance(features, Tensor) or features.ndim not in (3, 4):
        raise ValueError(f"the backbone is not supported: {name}.forward_features does not return one feature map")


def find_transformer_blocks(network: Any, size: tuple[int, int]) -> dict[nn.Module, int]:
    """Find the attention blocks whose input and output are tokens of the same shape, with the channels last.

    Args:
        network: A timm network.
        size: An image (height, width) that `network` accepts.

    Returns:
        The embedding dimension by block, in the order of execution.
    """
    embed_dims: dict[nn.Module, int] = {}

    def record_block(block: Any, inputs: tuple[Any, ...], output: Any) -> None:
        preserves_shape = inputs and isinstance(output, Tensor) and output.shape == getattr(inputs[0], "shape", None)
        if preserves_shape and output.shape[-1:] == block.norm1.weight.shape:
            embed_dims[block] = output.shape[-1]

    handles = [
        module.register_forward_hook(record_block)
        for module in network.modules()
        if hasattr(module, "attn") and getattr(getattr(module, "norm1", None), "weight", None) is not None
    ]
    try:
        check_feature_map(network, size)
    finally:
        for handle in handles:
            handle.remove()
    return embed_dims
