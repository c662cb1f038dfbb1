"""Gradient clipping, without which a fully fine-tuned ViT diverges at the papers' learning rates."""

from typing import Any

from torch import nn
from torch.nn.utils import clip_grad_norm_

from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StrategyProtocol

MAX_GRADIENT_NORM = 1.0


class ClippingPlugin(Plugin):
    """Clip each step's gradient to `MAX_GRADIENT_NORM`. A model with BatchNorm is stable, and is not clipped."""

    def before_update(self, strategy: StrategyProtocol[nn.Module], **kwargs: Any) -> None:
        if not any(isinstance(layer, nn.BatchNorm2d) for layer in strategy.model.modules()):
            clip_grad_norm_(strategy.model.parameters(), MAX_GRADIENT_NORM)
