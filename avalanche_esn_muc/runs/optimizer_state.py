"""Conversion of any optimizer's per-parameter state to and from named tensors and JSON values."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def flatten_optimizer_state(optimizer: Optimizer, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the entries of `optimizer.state`, keyed by `<parameter name>/<state key>`.

    Hyperparameters are not included: they come from the config, and the schedule recomputes the learning rate.

    Returns:
        The entries that are tensors, and the other entries, such as an integer step count.
    """
    entries = {
        f"{parameter_name}/{key}": value
        for parameter_name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in entries.items() if name not in tensors}


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, entries: Mapping[str, Any]) -> None:
    """Replace `optimizer.state` with `entries`, the union of the two results of `flatten_optimizer_state`."""
    parameters = dict(model.named_parameters())
    optimized_parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    parameter_indices = {parameter: index for index, parameter in enumerate(optimized_parameters)}
    state: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, value in entries.items():
        parameter_name, _, key = name.rpartition("/")
        parameter = parameters[parameter_name]
        if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
            # Files store contiguous tensors, but fused kernels require the parameter's memory format.
            value = torch.empty_like(parameter).copy_(value)
        state[parameter_indices[parameter]][key] = value
    # `load_state_dict` knows which entries belong on the parameter's device, and which on the CPU.
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
