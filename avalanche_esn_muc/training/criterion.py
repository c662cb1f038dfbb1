"""The user's criterion, which works in class ids, applied to a subset of the classes."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from avalanche.training.losses import MaskedCrossEntropy
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_esn_muc.data.samples import convert_to_class_ids
from avalanche_esn_muc.models.heads import pad_logits
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.training.protocol import StrategyProtocol
from avalanche_esn_muc.utils.avalanche_compat import get_criterion, set_criterion
from avalanche_esn_muc.utils.device import copy_to_device

EXCLUDED_LOG_PROBABILITY = -16.0
"""The log-probability of an excluded class. It is negligible in a softmax, and does not underflow in float32."""
IGNORED_INDEX = -100


class ClassSubsetCriterion:
    """Apply `loss_function` so that the classes without a logit affect neither the loss nor its gradient.

    Stock plugins call a strategy's criterion on `model(images)`, so this object takes its place in the strategy.

    Attributes:
        loss_function: The user's criterion.
        model: Its heads define the learned classes.
        min_class_count: The minimum number of columns that a criterion of an unknown type receives.
        training_output: The `mb_output` of the current step on a plain template, whose loss covers the trainable heads.
    """

    def __init__(self, loss_function: Callable[[Tensor, Tensor], Tensor], model: StagedModel[Any]) -> None:
        self.loss_function: Any = loss_function
        self.model = model
        self.min_class_count = 0
        self.training_output: Tensor | None = None
        self._columns: tuple[list[int], Tensor] = [], torch.empty(0, dtype=torch.long)

    @property
    def reduction(self) -> Any:
        """The `reduction` of `loss_function`, which `MIRPlugin` modifies."""
        return self.loss_function.reduction

    @reduction.setter
    def reduction(self, value: str) -> None:
        self.loss_function.reduction = value

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss over the learned classes and the classes of `targets`."""
        heads = self.model.stages
        if logits is self.training_output:
            heads, self.training_output = self.model.trainable_heads, None
        class_ids = self.remove_ignored(convert_to_class_ids(targets).tolist())
        return self.compute_loss(logits, targets, class_ids.union(*(head.class_ids for head in heads)))

    def remove_ignored(self, class_ids: Iterable[int]) -> set[int]:
        """Return `class_ids` without the `ignore_index` of `loss_function`."""
        return set(class_ids) - {getattr(self.loss_function, "ignore_index", None)}

    def compute_loss(self, logits: Tensor, targets: Tensor, class_ids: Iterable[int]) -> Tensor:
        """Compute the loss over `class_ids`, without synchronizing the device.

        Args:
            logits: Shape [batch_size, num_classes], where column i is class id i.
            targets: Class ids, shape [batch_size], or probabilities by class id, shape [batch_size, num_classes].
            class_ids: The classes that compete in the loss.
        """
        criterion, sorted_ids = self.loss_function, sorted(class_ids)
        logits = pad_logits(logits, max(sorted_ids, default=0) + 1)
        targets = targets.long() if targets.ndim == 1 else targets.to(logits.dtype)
        if type(criterion) is MaskedCrossEntropy:
            return self._compute_masked_cross_entropy(logits, targets, sorted_ids)
        columns = self._get_columns(sorted_ids, logits.device)
        # These criteria are evaluated on the subset, because label smoothing would count the other columns.
        is_timm_cross_entropy = type(criterion).__module__ == "timm.loss.cross_entropy"
        if type(criterion) is not nn.CrossEntropyLoss and not is_timm_cross_entropy:
            return cast(Tensor, criterion(self._exclude_other_classes(logits, targets, columns), targets))
        subset = targets[:, columns] if targets.ndim == 2 else torch.searchsorted(columns, targets.contiguous())
        if is_timm_cross_entropy:
            return cast(Tensor, criterion(logits[:, columns], subset))
        if targets.ndim == 1:
            subset = subset.masked_fill(targets == criterion.ignore_index, IGNORED_INDEX)
        weight = None if criterion.weight is None else _select_weights(criterion.weight, sorted_ids, columns)
        options = {"reduction": criterion.reduction, "label_smoothing": criterion.label_smoothing}
        return F.cross_entropy(logits[:, columns], subset, weight, ignore_index=IGNORED_INDEX, **options)

    def _get_columns(self, class_ids: list[int], device: torch.device) -> Tensor:
        if self._columns[0] != class_ids or self._columns[1].device != device:
            self._columns = class_ids, copy_to_device(torch.tensor(class_ids, dtype=torch.long), device)
        return self._columns[1]

    def _exclude_other_classes(self, logits: Tensor, targets: Tensor, columns: Tensor) -> Tensor:
        """Return one column per class id, with `EXCLUDED_LOG_PROBABILITY` outside `columns`."""
        buffers = self.loss_function.buffers() if isinstance(self.loss_function, nn.Module) else ()
        # A one-dimensional buffer holds a weight for each class id.
        sizes = [len(buffer) for buffer in buffers if buffer.ndim == 1] or [self.min_class_count]
        class_count = targets.shape[1] if targets.ndim == 2 else max(logits.shape[1], *sizes)
        selected_logits = logits[:, columns]
        excluded_logit = selected_logits.logsumexp(dim=1, keepdim=True) + EXCLUDED_LOG_PROBABILITY
        return excluded_logit.expand(-1, class_count).index_copy(1, columns, selected_logits)

    def _compute_masked_cross_entropy(self, logits: Tensor, targets: Tensor, class_ids: list[int]) -> Tensor:
        """Compute `MaskedCrossEntropy` in log space. Its own softmax underflows on low scores, and gives NaN."""
        mask = set(self.loss_function.current_mask(logits.shape[1]))
        columns = self._get_columns([class_id for class_id in class_ids if class_id in mask], logits.device)
        probabilities = targets[:, columns] if targets.ndim == 2 else targets[:, None] == columns
        losses = -(probabilities * logits[:, columns].log_softmax(dim=1)).sum(dim=1)
        return losses if self.reduction == "none" else losses.mean()


def _select_weights(weight: Tensor, class_ids: list[int], columns: Tensor) -> Tensor:
    """Return the weights of `class_ids` from weights by class id, or from exactly one weight for each of them."""
    weight = copy_to_device(weight, columns.device)
    if len(weight) == len(class_ids):
        return weight
    if len(weight) <= class_ids[-1]:
        raise ValueError(f"the criterion's weight has {len(weight)} entries, so it lacks class id {class_ids[-1]}")
    return weight[columns]


def install_criterion(strategy: StrategyProtocol[Any]) -> ClassSubsetCriterion:
    """Wrap the criterion of the Avalanche template `strategy` unless it is wrapped, and return the wrapper."""
    criterion = get_criterion(strategy)
    if not isinstance(criterion, ClassSubsetCriterion):
        criterion = ClassSubsetCriterion(criterion, strategy.model)
        set_criterion(strategy, criterion)
    benchmark = getattr(getattr(strategy.experience, "origin_stream", None), "benchmark", None)
    criterion.model = strategy.model
    criterion.min_class_count = max(getattr(benchmark, "n_classes", 0), strategy.model.classifier_size)
    return criterion
