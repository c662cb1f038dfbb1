"""The plugin that builds the stage-cumulative temperature pool."""

from collections.abc import Sequence
from typing import Any

import torch

from avalanche_esn_muc.esn.energy import count_latest_stage_selections
from avalanche_esn_muc.esn.stage_tokens import iterate_stage_tokens
from avalanche_esn_muc.esn.voting import VotingHead, VotingModel
from avalanche_esn_muc.models.staged_model import eval_mode
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StrategyProtocol
from avalanche_esn_muc.utils import distributed

PAPER_CANDIDATES = tuple(step / 1000 for step in range(1, 1001))


class TemperaturePoolPlugin(Plugin):
    """Add a temperature to the model's pool after each stage but the first (Algorithm 1, lines 9 to 16).

    The temperature is the first candidate that selects the new stage for the most of its training images, with the
    evaluation transform.

    Args:
        candidates: The candidate temperatures Ψ.
    """

    def __init__(self, candidates: Sequence[float] = PAPER_CANDIDATES) -> None:
        super().__init__()
        if len(candidates) == 0 or not min(candidates) > 0:
            raise ValueError(f"the candidate temperatures must be non-empty and positive, got {candidates}")
        self.candidates = torch.as_tensor(candidates, dtype=torch.float32)

    @torch.no_grad()
    def after_training_exp(self, strategy: StrategyProtocol[VotingModel[VotingHead]], **kwargs: Any) -> None:
        model = strategy.model
        if len(model.heads) < 2:
            return
        with eval_mode(model):
            logits = [model.compute_head_logits(tokens, model.stages) for tokens, _ in iterate_stage_tokens(strategy)]
        counts = count_latest_stage_selections(torch.cat(logits), self.candidates.to(logits[0].device)).float()
        distributed.all_reduce_sum([counts])
        model.stages[-1].temperature.fill_(self.candidates[int(counts.argmax())])
