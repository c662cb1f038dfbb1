"""JSON descriptions of timm networks, from which a saved model is rebuilt without pickle."""

import json
from collections.abc import Callable
from typing import Any

import timm
import torch
from timm.models import get_model_args
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from avalanche_esn_muc.models.timm_compat import remove_loader_arguments


def _get_mlp_ratio(vit: Any) -> float | None:
    """Return None, which selects the architecture's default, if the blocks have another kind of MLP."""
    hidden_layer = getattr(getattr(vit.blocks[0], "mlp", None), "fc1", None)
    # timm truncates `embed_dim * mlp_ratio` to an integer, so the 0.5 guards against rounding error.
    return None if hidden_layer is None else (hidden_layer.out_features + 0.5) / vit.embed_dim


_VIT_ARGUMENT_GETTERS: dict[str, Callable[[Any], Any]] = {
    "img_size": lambda vit: vit.patch_embed.img_size,
    "patch_size": lambda vit: vit.patch_embed.patch_size,
    "in_chans": lambda vit: vit.in_chans,
    "embed_dim": lambda vit: vit.embed_dim,
    "depth": lambda vit: len(vit.blocks),
    "num_heads": lambda vit: vit.blocks[0].attn.num_heads,
    "mlp_ratio": _get_mlp_ratio,
    "class_token": lambda vit: vit.has_class_token,
    "reg_tokens": lambda vit: vit.num_reg_tokens,
    "no_embed_class": lambda vit: vit.no_embed_class,
    "global_pool": lambda vit: vit.global_pool,
    "dynamic_img_size": lambda vit: vit.dynamic_img_size,
}


def build_network(description: dict[str, Any]) -> nn.Module:
    """Create a randomly initialized network from the result of `describe_network`."""
    if not timm.is_model(description["architecture"]):
        raise ValueError(f"the installed version of timm has no architecture {description['architecture']!r}")
    # The description comes from a file, so it must not make timm open other files.
    arguments = remove_loader_arguments(description["arguments"])
    arguments = {name: _convert_lists_to_tuples(value) for name, value in arguments.items()}
    network: nn.Module = timm.create_model(description["architecture"], **arguments)
    return network


def describe_network(network: nn.Module) -> dict[str, Any] | None:
    """Return the timm architecture and arguments that rebuild `network`, or None if timm cannot rebuild it."""
    architecture, arguments = getattr(network, "pretrained_cfg", {}).get("architecture"), get_model_args(network)
    if type(network) is VisionTransformer:
        architecture = architecture or "vit_base_patch16_224"
        arguments |= {name: get_argument(network) for name, get_argument in _VIT_ARGUMENT_GETTERS.items()}
    if architecture is None:
        return None
    # An argument that JSON cannot hold, such as a layer class, becomes None, for which timm takes its default.
    arguments = json.loads(json.dumps(arguments, default=lambda _: None))
    description = {"architecture": architecture, "arguments": arguments}
    with torch.device("meta"):
        rebuilt_network = build_network(description)
    return description if _get_structure(rebuilt_network) == _get_structure(network) else None


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _get_structure(network: nn.Module) -> tuple[str, dict[str, torch.Size]]:
    return repr(network), {name: value.shape for name, value in network.state_dict().items()}
