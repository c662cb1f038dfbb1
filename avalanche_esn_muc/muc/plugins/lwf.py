"""Learning without Forgetting over the main and side heads."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from avalanche_esn_muc.muc.feature_hook import FeatureCapturePlugin
from avalanche_esn_muc.muc.losses import distillation_loss
from avalanche_esn_muc.muc.model import MUCModel
from avalanche_esn_muc.training.protocol import StrategyProtocol
from avalanche_esn_muc.training.stock_plugins import REPLAY_PLUGINS
from avalanche_esn_muc.utils.validation import check_at_least


def create_teacher(model: MUCModel) -> MUCModel:
    """Create a frozen copy of `model`. As in the authors' code, unfrozen BatchNorm layers use batch statistics."""
    teacher: MUCModel = deepcopy(model).requires_grad_(False)
    for module in teacher.modules():
        if isinstance(module, _BatchNorm) and module.training:
            module.track_running_stats = False
        else:
            module.training = False
    return teacher


def compute_old_logits(model: MUCModel, features: Tensor) -> Tensor:
    """Compute the logits of all tasks but the last, shape [batch_size, 1 + K, num_old_classes]."""
    return torch.cat([head(features) for head in model.stages[:-1]], dim=2)


class SideLwFPlugin(FeatureCapturePlugin):
    """Replace the loss in task t with (loss + (t - 1) * distillation_loss) / t (Eq. 12 to 14).

    Args:
        temperature: The softmax temperature of the distillation loss.
        alpha: If given, the loss is loss + alpha * distillation_loss, as in Avalanche's `LwF`. A sequence has one value
            per task, including the first. With a stock replay plugin, the default is 1.

    Attributes:
        teacher: The frozen model from the start of the current task. None in the first task and between tasks.
    """

    def __init__(self, temperature: float = 2.0, alpha: float | Sequence[float] | None = None) -> None:
        super().__init__()
        if not temperature > 0:
            raise ValueError(f"temperature must be positive, got {temperature}")
        for value in alpha if isinstance(alpha, Sequence) else [alpha]:
            check_at_least(0, alpha=value)
        self.temperature, self.alpha = temperature, alpha
        self._task_alpha: float | None = None
        self.teacher: MUCModel | None = None

    def before_training_exp(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        self._task_alpha = self._select_alpha(strategy)
        self.teacher = create_teacher(strategy.model) if len(strategy.model.heads) > 1 else None

    def _select_alpha(self, strategy: StrategyProtocol[MUCModel]) -> float | None:
        task_count = len(strategy.model.heads)
        if self.alpha is None and any(isinstance(plugin, REPLAY_PLUGINS) for plugin in strategy.plugins):
            # The cross-entropy now covers the old tasks too, so dividing it by t would only slow down all learning.
            return 1.0
        if not isinstance(self.alpha, Sequence):
            return self.alpha
        if task_count > len(self.alpha):
            raise ValueError(f"alpha has {len(self.alpha)} values, but task {task_count} requires one value per task")
        return self.alpha[task_count - 1]

    def before_forward(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        if self.teacher is not None:
            super().before_forward(strategy, **kwargs)

    def before_backward(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        if self.teacher is None:
            return
        with torch.no_grad():
            teacher_logits = compute_old_logits(self.teacher, self.teacher.encode(strategy.mb_x))
        logits = compute_old_logits(strategy.model, self.pop_features())
        loss, task_count = self.compute_distillation_loss(logits, teacher_logits), len(strategy.model.heads)
        if self._task_alpha is None:
            strategy.loss = (strategy.loss + (task_count - 1) * loss) / task_count
        else:
            strategy.loss = strategy.loss + self._task_alpha * loss

    def compute_distillation_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Compute the distillation loss from two tensors of shape [batch_size, 1 + K, num_old_classes]."""
        return distillation_loss(logits, teacher_logits, self.temperature)

    def after_training_exp(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        self.teacher = None
