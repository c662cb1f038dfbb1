"""The base classes of ESN's models and heads, which select a stage by the vote of the temperature pool."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from avalanche_esn_muc.esn.energy import select_stage_by_vote
from avalanche_esn_muc.models.backbones import PretrainedWeightsId
from avalanche_esn_muc.models.heads import StageHead
from avalanche_esn_muc.models.staged_model import StagedModel


class VotingHead(StageHead):
    """The classifier of one stage, with its entry of the temperature pool.

    Attributes:
        temperature: A scalar. It is 0 until the stage is calibrated, and always 0 for the first stage.
    """

    temperature: Tensor

    def __init__(self, class_ids: Sequence[int]) -> None:
        super().__init__(class_ids)
        self.register_buffer("temperature", torch.zeros(()))


class VotingModel[Head: VotingHead](StagedModel[Head]):
    """A model in which the temperature pool selects a stage, whose head predicts the class.

    Attributes:
        PRETRAINED: The qualified submodule name of the pretrained network.
        checkpoint: The id of the pretrained weights if the backbone was given by name, otherwise None.
    """

    PRETRAINED: ClassVar[str]
    checkpoint: PretrainedWeightsId | None

    @property
    def pretrained(self) -> nn.Module:
        """The pretrained network."""
        network: nn.Module = self.get_submodule(self.PRETRAINED)
        return network

    @property
    def temperatures(self) -> list[float]:
        """The temperature pool Ω, with one temperature per calibrated stage."""
        return [float(head.temperature) for head in self.stages if head.temperature > 0]

    def select_stage(self, logits: Tensor) -> Tensor:
        return select_stage_by_vote(logits, torch.stack([head.temperature for head in self.stages]))
