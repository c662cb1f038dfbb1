"""The plugin that adds the energy anchor loss."""

from typing import Any, get_args

import torch
from torch import nn

from avalanche_esn_muc.data.batches import get_class_ids
from avalanche_esn_muc.esn.energy import AnchorForm, anchor_loss
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StrategyProtocol
from avalanche_esn_muc.utils.validation import check_at_least


class EnergyAnchorPlugin(Plugin):
    """Add the anchor loss of the logits of the current experience's classes to the training loss (Eq. 7 and 8).

    Args:
        anchor: The target energy Δ.
        weight: The weight λ of the anchor loss.
        form: "code" follows the authors' code. "paper" is Eq. 7 as printed, which is much less accurate.
    """

    def __init__(self, anchor: float = -10.0, weight: float = 0.1, form: AnchorForm = "code") -> None:
        super().__init__()
        if form not in get_args(AnchorForm):
            raise ValueError(f"the anchor form must be 'code' or 'paper', got {form!r}")
        check_at_least(0, weight=weight)
        self.anchor, self.weight, self.form = anchor, weight, form

    def before_training_exp(self, strategy: StrategyProtocol[nn.Module], **kwargs: Any) -> None:
        self._class_ids = torch.tensor(get_class_ids(strategy.experience.dataset), device=strategy.device)

    def before_backward(self, strategy: StrategyProtocol[nn.Module], **kwargs: Any) -> None:
        logits = strategy.mb_output[:, self._class_ids]
        strategy.loss = strategy.loss + self.weight * anchor_loss(logits, self.anchor, self.form)
