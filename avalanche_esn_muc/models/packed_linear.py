"""CPU linear layers whose weights are cast to bfloat16 and reordered for oneDNN once, instead of in every call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from avalanche_esn_muc.models.weight_cache import DerivedWeightCache

BATCH_SIZE_HINT = 1024


class PackedLinear(TorchFunctionMode):
    """A context in which `F.linear` uses packed weights if it needs no gradient. Results equal those of autocast.

    Args:
        weight_cache: Stores the packed weights between calls.
    """

    def __init__(self, weight_cache: DerivedWeightCache) -> None:
        super().__init__()
        self.weight_cache = weight_cache

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._apply_linear if func is F.linear else func)(*args, **kwargs or {})

    def _apply_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        requires_grad = any(tensor is not None and tensor.requires_grad for tensor in (input, weight, bias))
        if (requires_grad and torch.is_grad_enabled()) or not isinstance(weight, nn.Parameter):
            return F.linear(input, weight, bias)
        ops = torch.ops.mkldnn
        packed_weight = self.weight_cache.get(
            weight, [weight], lambda: ops._reorder_linear_weight(weight.bfloat16(), BATCH_SIZE_HINT)
        )
        bias = None if bias is None else bias.bfloat16()
        return ops._linear_pointwise(input.bfloat16(), packed_weight, bias, "none", [], "")
