"""Rollback of a model to an earlier point in training."""

from typing import Any

import torch

from avalanche_esn_muc.models.staged_model import StagedModel


class Snapshot:
    """A copy of the state of `model` that the current stage can modify."""

    def __init__(self, model: StagedModel[Any]) -> None:
        self.head_count, self.readout = len(model.heads), model.readout
        self.state = {name: value.clone() for name, value in model.get_mutable_state().items()}

    @torch.no_grad()
    def restore(self, model: StagedModel[Any]) -> None:
        """Roll `model` back in place, removing the heads that were added since."""
        model.truncate_heads(self.head_count)
        model.readout = self.readout
        current_state = model.state_dict()
        for name, value in self.state.items():
            current_state[name].copy_(value)
