"""The gain of side classifiers over LwF on CIFAR-100, with the distillation of the paper and of the authors' code."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from avalanche_esn_muc import MUCModel, SideLwFPlugin
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.training.protocol import StrategyProtocol
from experiments.common.cli import main
from experiments.common.experiment import define_curve_table
from experiments.common.protocols import Result, Run, create_muc_run, train_run
from experiments.common.rows import Row


class DoubledLwFPlugin(SideLwFPlugin):
    """Double the distillation loss, so that LwF has the total weight of the two terms of Eq. 14."""

    def compute_distillation_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        return 2 * super().compute_distillation_loss(logits, teacher_logits)


class AuthorsLwFPlugin(SideLwFPlugin):
    """Train the old main heads, and distill only the previous task's side heads, as the authors' code does."""

    def before_forward(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        super().before_forward(strategy)
        for head in strategy.model.stages[:-1]:
            head.main.requires_grad_(True)

    def compute_distillation_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        main_loss = super().compute_distillation_loss(logits[:, :1], teacher_logits[:, :1])
        if logits.shape[1] == 1:
            return main_loss
        class_count = len(self.teacher.stages[-2].class_ids)
        side_logits = (tensor[:, 1:, -class_count:].reshape(-1, 1, class_count) for tensor in (logits, teacher_logits))
        return main_loss + super().compute_distillation_loss(*side_logits)


def _train_with_plugin(
    config: RunConfig, run_directory: Path, cache_directory: Path, *, plugin_class: type[SideLwFPlugin]
) -> Result:
    with patch("avalanche_esn_muc.muc.strategy.SideLwFPlugin", plugin_class):
        return train_run(config, run_directory, cache_directory) | {"distillation": plugin_class.__name__}


def create_run(method: str, suffix: str, plugin_class: type[SideLwFPlugin] = SideLwFPlugin) -> Run:
    """Return a run with `plugin_class`. Shortened sizes have three tasks, the minimum with two old tasks to distill."""
    run = create_muc_run(method).create_variant(suffix)
    execute = partial(_train_with_plugin, plugin_class=plugin_class)
    return replace(run, short_fields=run.short_fields | {"first_experiences": 3}, execute=execute)


ROWS = [
    Row("LwF", create_run("lwf", "paper")),
    Row("LwF, distillation doubled", create_run("lwf", "doubled", DoubledLwFPlugin)),
    Row("MUC-LwF", create_run("muc-lwf", "paper")),
    Row("LwF as in the authors' code", create_run("lwf", "released", AuthorsLwFPlugin)),
    Row("MUC-LwF as in the authors' code", create_run("muc-lwf", "released", AuthorsLwFPlugin)),
]
EXPERIMENT = define_curve_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
