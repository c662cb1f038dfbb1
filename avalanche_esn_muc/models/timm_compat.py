"""Every use of a private timm name, behind public ones. Review this module when upgrading timm."""

from typing import Any

from timm.models._input import _filter_model_args
from torch import Tensor, nn


def embed_images(vit: Any, images: Tensor) -> Tensor:
    """Compute the input of the first block of a timm `VisionTransformer`.

    Args:
        vit: The network.
        images: Shape [batch_size, channels, height, width].

    Returns:
        The prefix and patch tokens with position embeddings, shape [batch_size, num_tokens, embed_dim].
    """
    tokens: Tensor = vit.norm_pre(vit._pos_embed(vit.patch_embed(images)))
    return tokens


def set_fused_attention(vit: Any, enabled: bool) -> None:
    """Select `F.scaled_dot_product_attention` or explicit matrix products in every block of `vit`."""
    for block in vit.blocks:
        block.attn.fused_attn = enabled


def get_layer_settings(network: nn.Module) -> list[dict[str, Any]]:
    """Return each module's scalar and tuple attributes, such as `num_heads`, many of which `repr` omits."""
    return [
        {
            name: value
            for name, value in sorted(vars(module).items())
            if isinstance(value, int | float | str | tuple)
            and name not in ("training", "fused_attn")
            and not name.startswith("_")
        }
        for module in network.modules()
    ]


def remove_loader_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` without those that make `timm.create_model` read or download a file."""
    architecture_arguments: dict[str, Any] = _filter_model_args(arguments)
    return architecture_arguments
