"""Memory Aware Synapses over the main and side heads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from avalanche_esn_muc.data.device_loader import iterate_device_batches
from avalanche_esn_muc.models.staged_model import eval_mode
from avalanche_esn_muc.muc.importance import compute_penalty_weights, compute_summed_importance
from avalanche_esn_muc.muc.model import MUCModel
from avalanche_esn_muc.muc.plugins.exemplars import ExemplarPlugin
from avalanche_esn_muc.muc.plugins.side_classifiers import SideClassifierPlugin
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StrategyProtocol
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.validation import check_at_least

MAX_GRADIENT_VALUES = 2**26
"""The maximum number of per-image gradient values in memory."""
MAX_BATCH_SIZE = 128


class SideMASPlugin(Plugin):
    """Penalize changes of the extractor's parameters since the previous task, weighted by importance (Eq. 6 to 11).

    It must come after `ExemplarPlugin` and `SideClassifierPlugin`, because it uses the final extractor and side heads.

    Args:
        strength: The weight λ of the penalty. The paper uses 0.01 for CIFAR-100 and 0.005 for Tiny ImageNet.
        stability: A constant stability factor γ, such as 1 or 1.5 (Table 5). Default: the factor of Eq. 10.

    Attributes:
        importance: α and each δ, summed over the learned tasks, by extractor parameter name. Each tensor has shape
            [1 + K, *parameter.shape]. To continue training a loaded model, set it to its value at the time of saving.
    """

    state_name = "importance"
    runs_after = (ExemplarPlugin, SideClassifierPlugin)

    def __init__(self, strength: float = 0.01, stability: float | None = None) -> None:
        super().__init__()
        check_at_least(0, strength=strength, stability=stability)
        self.penalty_weight, self.stability_factor = strength, stability
        self.importance: dict[str, Tensor] = {}
        # The importance at the start of the current task, keyed by the index of that task.
        self._task_start_importance: dict[int, dict[str, Tensor]] = {}
        # For each penalized parameter: the parameter, its value after the previous task, and its penalty weights.
        self._penalty_terms: list[tuple[Tensor, Tensor, Tensor]] = []

    def state_dict(self) -> dict[str, Tensor]:
        """Return a shallow copy of `importance`."""
        return dict(self.importance)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace `importance` with `state`."""
        self.importance, self._task_start_importance = dict(state), {}

    def before_train_dataset_adaptation(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        task_count = len(strategy.model.heads)
        # A restarted task must not add its importance twice.
        self.importance = self._task_start_importance.get(task_count, self.importance)
        self._task_start_importance = {task_count: dict(self.importance)} if self.importance or not task_count else {}
        has_trainable_parameters = any(parameter.requires_grad for parameter in strategy.model.extractor.parameters())
        if has_trainable_parameters and task_count and not self.importance:
            raise ValueError(
                f"SideMASPlugin.importance is empty, but the model has {task_count} trained tasks. "
                "Set `importance`, load a strategy checkpoint, or resume with `esn-muc train --from RUN_DIRECTORY`."
            )

    def before_training_exp(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        self._penalty_terms = []
        for name, parameter in strategy.model.extractor.named_parameters():
            if parameter.requires_grad and name in self.importance:
                weights = compute_penalty_weights(self.importance[name].to(parameter.device), self.stability_factor)
                # The foreach kernels require the memory layout of the parameter.
                weights = torch.empty_like(parameter).copy_(self.penalty_weight * weights)
                self._penalty_terms.append((parameter, parameter.detach().clone(), weights))

    @torch.no_grad()
    def after_backward(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        """Add the penalty to the loss, and its closed-form gradient 2λ(α + γδ)(θ - θ̃) to the gradients."""
        terms = [term for term in self._penalty_terms if term[0].grad is not None]
        if terms:
            parameters, previous_values, weights = zip(*terms, strict=True)
            parameter_deltas = torch._foreach_sub(parameters, previous_values)
            weighted_deltas = torch._foreach_mul(parameter_deltas, weights)
            torch._foreach_add_([parameter.grad for parameter in parameters], weighted_deltas, alpha=2)
            penalties = torch._foreach_norm(torch._foreach_mul(weighted_deltas, parameter_deltas), 1)
            strategy.loss = strategy.loss + torch.stack(penalties).sum()

    def after_training_exp(self, strategy: StrategyProtocol[MUCModel], num_workers: int = 0, **kwargs: Any) -> None:
        self._penalty_terms = []
        model, dataset = strategy.model, strategy.adapted_dataset.eval()
        totals = {
            name: parameter.new_zeros(1 + model.side_classifiers, *parameter.shape)
            for name, parameter in model.extractor.named_parameters()
            if parameter.requires_grad
        }
        if totals:
            values_per_image = sum(total.numel() for total in totals.values())
            batch_size = min(MAX_BATCH_SIZE, max(1, MAX_GRADIENT_VALUES // values_per_image))
            batches = iterate_device_batches(dataset, "Measuring importance", batch_size, strategy.device, num_workers)
            with eval_mode(model):
                for images, *_ in batches:
                    sums = compute_summed_importance(model.extractor, model.stages[-1], images, model.precision)
                    torch._foreach_add_(list(totals.values()), [sums[name] for name in totals])
            distributed.all_reduce_sum(list(totals.values()))
        for name, total in totals.items():
            self.importance[name] = total.cpu() / len(dataset) + self.importance.get(name, 0)
