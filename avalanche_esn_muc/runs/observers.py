"""Plugins that observe a run: progress bars, confusion counts, reliability and energy histograms."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from avalanche_esn_muc.evaluation.confusion import ConfusionCounts
from avalanche_esn_muc.evaluation.reliability import describe_reliability
from avalanche_esn_muc.models.confidence import compute_confidence
from avalanche_esn_muc.models.heads import compute_negative_energy
from avalanche_esn_muc.training.metrics import get_target_stages
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StagedStrategyProtocol
from avalanche_esn_muc.utils import distributed

HISTOGRAM_BIN_COUNT = 40


class ProgressBarPlugin(Plugin):
    """Show one progress bar for the training steps of each stage, and one for each test experience."""

    def before_training_exp(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        steps_per_epoch = len(strategy.dataloader)
        self._create_bar(
            f"Stage {len(strategy.model.heads)}",
            step_count=strategy.train_epochs * steps_per_epoch,
            initial_step=strategy.clock.train_exp_epochs * steps_per_epoch,
        )

    def after_training_iteration(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        self._advance_bar()

    def before_eval_exp(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        self._create_bar(f"Testing experience {strategy.experience.current_experience + 1}", len(strategy.dataloader))

    def after_eval_iteration(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        self._advance_bar()

    def _create_bar(self, description: str, step_count: int, initial_step: int = 0) -> None:
        self._bar = tqdm(
            desc=description,
            total=step_count,
            initial=initial_step,
            leave=False,
            delay=2,
            mininterval=1,
            disable=not distributed.is_main(),
        )

    def _advance_bar(self) -> None:
        self._bar.update()
        if self._bar.n >= self._bar.total:
            self._bar.close()


class ConfusionPlugin(Plugin):
    """Count the predictions of the latest evaluation, by the names in `model.class_names`."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[int, ConfusionCounts] = {}

    def before_eval(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        self._counts = {}

    def before_eval_exp(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        self._pairs: list[Tensor] = []

    def after_eval_iteration(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        self._pairs.append(torch.stack([strategy.mb_y, strategy.mb_output.argmax(dim=1)], dim=1))

    def after_eval_exp(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        names = strategy.model.class_names
        pairs = ((names[target], names[prediction]) for target, prediction in torch.cat(self._pairs).tolist())
        self._counts[strategy.experience.current_experience] = Counter(pairs)

    def pop_counts(self) -> dict[int, ConfusionCounts]:
        """Return and clear the counts, which are keyed by the index of the test experience."""
        counts, self._counts = self._counts, {}
        return counts


class ReliabilityPlugin(Plugin):
    """Collect the confidence that `predict` would print for each image of the latest evaluation."""

    def before_eval(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        self._confidences: list[Tensor] = []
        self._is_correct: list[Tensor] = []

    def after_eval_iteration(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        if strategy.mb_prediction is None or strategy.mb_features is None:
            return
        scores, shard = strategy.mb_prediction.scores, distributed.get_shard_indices(len(strategy.mb_y))
        probabilities, _ = compute_confidence(strategy.model, strategy.mb_features, scores[shard.start : shard.stop])
        self._confidences.append(distributed.all_gather_tensor(probabilities.amax(dim=1)))
        self._is_correct.append(scores.argmax(dim=1) == strategy.mb_y)

    def compute_bins(self) -> dict[str, Any]:
        """Return the result of `describe_reliability`."""
        return describe_reliability(torch.cat(self._confidences).cpu(), torch.cat(self._is_correct).cpu())


class EnergyHistogramPlugin(Plugin):
    """Collect the negative free energy (at temperature 1) of each head on the images of the latest evaluation."""

    def before_eval(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        self._negative_energies: list[Tensor] = []
        self._target_stages: list[Tensor] = []

    def after_eval_iteration(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        if strategy.mb_prediction is not None:
            self._negative_energies.append(compute_negative_energy(strategy.mb_prediction.logits).cpu())
            self._target_stages.append(get_target_stages(strategy).cpu())

    def compute_histograms(self) -> dict[str, Any]:
        """Return the `energy_histograms` entry of results.json.

        Returns:
            The bin `edges`, which all heads share, and for each head the counts of in-stage images (`own`) and of
            out-of-stage images (`other`).
        """
        negative_energies, target_stages = (
            torch.cat(batches).numpy() for batches in (self._negative_energies, self._target_stages)
        )
        edges = np.histogram_bin_edges(negative_energies, HISTOGRAM_BIN_COUNT)
        in_stage_counts, out_of_stage_counts = [], []
        for stage_index, values in enumerate(negative_energies.T):
            in_stage_counts.append(np.histogram(values[target_stages == stage_index], edges)[0].tolist())
            out_of_stage_counts.append(np.histogram(values[target_stages != stage_index], edges)[0].tolist())
        return {"edges": edges.tolist(), "own": in_stage_counts, "other": out_of_stage_counts}
