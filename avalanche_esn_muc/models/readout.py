"""The base class of classifiers that are computed from the feature statistics of all stages."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_esn_muc.models.calibration import (
    Calibration,
    compute_temperature_losses,
    select_inverse_temperature,
    select_known_threshold,
    update_calibration,
)
from avalanche_esn_muc.models.class_statistics import ClassStatistics, add_images, select_classes
from avalanche_esn_muc.models.heads import MASKED_LOGIT, SELECTION_MARGIN, StageHead, scatter_logits, stack_logits

type HeadClasses = Sequence[Sequence[int]]
"""The `class_ids` of each head."""

IMAGE_CHUNK_SIZE = 8192
"""The number of images per update of the statistics, which bounds its memory."""
FOLD_COUNT = 5
MIN_HELD_OUT_COUNT, MAX_FOLD_SIZE = 1000, 10_000
"""Cross-validation stops after the fold that reaches the first count, and holds out at most the second per fold."""
MAX_HEAD_SIZE_RATIO = 1.5
"""The logits of heads are on a common scale only if their numbers of classes differ by at most this factor."""


class Readout(nn.Module, ABC):
    """A linear classifier with one row for each class of each head, whose scores are added to the heads' logits.

    A head is trained on its own classes only, so logits of different heads are poorly calibrated against each other.
    A readout is fitted to all classes jointly. It is immutable: each stage creates a new one from the previous one.

    It stores the fields of its `ClassStatistics` and its `Calibration` as buffers. A readout of format version 1 has
    exact statistics instead and no calibration, until `add_stage` or `remove_classes` replaces it.

    Args:
        buffers: The tensors of the readout, keyed by the names under which they are stored in a saved model.

    Attributes:
        weight: Shape [num_rows, feature_dim].
        bias: Shape [num_rows].
        head_weight: The scalar multiplier of the heads' logits in the sum.
        head_centering: 1 if each head's maximum is subtracted from its logits, otherwise 0. A centered head only ranks
            its own classes, and a centered head of one class adds nothing.
        inverse_temperature: The scalar multiplier of the logits of the probabilities.
        known_threshold: The lowest known score of an image that counts as known.
    """

    weight: Tensor
    bias: Tensor
    head_weight: Tensor
    head_centering: Tensor
    inverse_temperature: Tensor
    known_threshold: Tensor

    def __init__(self, buffers: Mapping[str, Tensor]) -> None:
        super().__init__()
        for stored_name, value in buffers.items():
            self.register_buffer(stored_name, value)

    @abstractmethod
    def pool_features(self, features: Tensor) -> Tensor:
        """Map the result of `model.forward_features` to one vector per image, shape [batch_size, pooled_dim]."""

    def project_features(self, pooled_features: Tensor) -> Tensor:
        """Map the result of `pool_features` to the classifier's input, shape [batch_size, feature_dim]."""
        return pooled_features

    @abstractmethod
    def fit_classifier(self, statistics: ClassStatistics) -> dict[str, Tensor]:
        """Return `weight` and `bias` with one row per class of `statistics`, and the buffers of the subclass."""

    @abstractmethod
    def compute_head_weight(self, head_classes: HeadClasses, image_count: float) -> float:
        """Return the value of `head_weight` for heads that have learned `image_count` images in total."""

    @abstractmethod
    def migrate_statistics(self, row_class_ids: Tensor) -> ClassStatistics:
        """Convert the statistics of format version 1, given the class id of each row, shape [num_rows]."""

    @abstractmethod
    def compute_confidence_terms(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Map the result of `project_features` to the terms that are calibrated.

        They exclude the heads, which have been trained on every image that is available for calibration.

        Returns:
            The logits of the probabilities, shape [batch_size, num_rows], and the known score, shape [batch_size].
        """

    def compute_known_scales(self, class_ids: Tensor) -> Tensor:
        """Compute the unit in which the known scores of each of `class_ids` are stored, with the same shape."""
        return self.bias.new_ones(len(class_ids))

    @property
    def is_format_1(self) -> bool:
        """Whether the buffers are those of format version 1."""
        return hasattr(self, "weight") and not hasattr(self, "components")

    def compute_features(self, features: Tensor) -> Tensor:
        """Map the result of `model.forward_features` to the classifier's input, shape [batch_size, feature_dim]."""
        return self.project_features(self.pool_features(features))

    def count_excess_rows(self, heads: Sequence[StageHead]) -> int:
        """Return the number of rows minus the total number of classes in `heads`."""
        return len(self.bias) - sum(len(head.class_ids) for head in heads)

    def forward(self, features: Tensor, heads: Sequence[StageHead]) -> Tensor:
        """Compute the scores, shifted so that the maximum of each image is 0.

        Args:
            features: The result of `model.forward_features`.
            heads: The heads whose classes correspond to the rows.

        Returns:
            Shape [batch_size, num_stages, max_classes], padded with `MASKED_LOGIT`.
        """
        return _stack_rows(F.linear(self.compute_features(features), self.weight, self.bias), heads)

    def combine_scores(self, features: Tensor, heads: Sequence[StageHead], logits: Tensor) -> Tensor:
        """Add the heads' weighted `logits` to this readout's scores. The shapes are those of `forward`."""
        if not self.is_format_1:
            logits = logits - self.head_centering * logits.amax(dim=2, keepdim=True)
        scores: Tensor = self(features, heads)
        return scores + self.head_weight * logits

    def compute_confidence(self, features: Tensor, heads: Sequence[StageHead], scores: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the probabilities and the known score.

        Args:
            features: The result of `model.forward_features`.
            heads: The heads whose classes correspond to the rows.
            scores: The model's scores, shape [batch_size, num_classes].

        Returns:
            Probabilities with the shape and the argmax of `scores`, and the known score, shape [batch_size].
        """
        inputs = self.compute_features(features)
        if self.is_format_1:
            return scores.softmax(dim=1), F.linear(inputs, self.weight, self.bias).amax(dim=1)
        row_logits, known_score = self.compute_confidence_terms(inputs)
        logits = scatter_logits(_stack_rows(self.inverse_temperature * row_logits, heads), heads, scores.shape[1])
        # If the heads overrule the readout, their class and the readout's are about equally probable.
        logits = logits.scatter(1, scores.argmax(dim=1, keepdim=True), SELECTION_MARGIN)
        return logits.softmax(dim=1), known_score

    def get_known_threshold(self) -> float:
        """Return the lowest known score of an image that counts as known, or -inf without calibration."""
        return -math.inf if self.is_format_1 else float(self.known_threshold)

    def get_statistics(self, head_classes: HeadClasses) -> ClassStatistics:
        """Return the statistics. `head_classes` may include heads that were added after the readout was fitted."""
        if self.is_format_1:
            row_class_ids = torch.tensor(list(chain(*head_classes))[: len(self.bias)], device=self.bias.device)
            return self.migrate_statistics(row_class_ids)
        return ClassStatistics(*map(self.get_buffer, ClassStatistics._fields))

    def refit(
        self, statistics: ClassStatistics, head_classes: HeadClasses, calibration: Calibration | None = None
    ) -> Self:
        """Create the readout of `statistics`, with the feature map of this one and rows for `head_classes`."""
        if calibration is None:
            calibration = Calibration.create_empty(statistics.means.device)
        buffers = statistics._asdict() | calibration._asdict() | self.fit_classifier(statistics)
        rows = torch.searchsorted(statistics.class_ids, statistics.class_ids.new_tensor(list(chain(*head_classes))))
        head_sizes = [len(class_ids) for class_ids in head_classes if class_ids]
        needs_centering = min(head_sizes) == 1 or max(head_sizes) > MAX_HEAD_SIZE_RATIO * min(head_sizes)
        head_weight = self.compute_head_weight(head_classes, float(statistics.counts.sum()))
        buffers |= {
            "weight": buffers["weight"][rows],
            "bias": buffers["bias"][rows],
            "head_weight": statistics.means.new_tensor(head_weight),
            "head_centering": statistics.means.new_tensor(float(needs_centering)),
            "inverse_temperature": select_inverse_temperature(calibration),
        }
        # Copies, because a saved model can hold neither views nor tensors that share memory.
        readout = type(self)(
            {name: value.clone(memory_format=torch.contiguous_format) for name, value in buffers.items()}
        )
        known_scales = readout.compute_known_scales(calibration.calibrated_class_ids)
        readout.register_buffer("known_threshold", select_known_threshold(calibration, known_scales))
        return readout

    def add_stage(
        self,
        statistics: ClassStatistics | None,
        pooled_features: Tensor,
        labels: Tensor,
        head_classes: HeadClasses,
        *,
        has_drifted: bool = False,
    ) -> Self:
        """Create the readout that has also learned a stage, and calibrate it by cross-validation on that stage.

        Args:
            statistics: The statistics of the earlier stages in the current feature space, or None in the first stage.
            pooled_features: The result of `pool_features` for the images of the stage, shape [num_images, pooled_dim].
            labels: Their class ids, shape [num_images].
            head_classes: The class ids of each head, including that of the stage.
            has_drifted: Whether the features have changed, which invalidates the earlier stages' temperature losses.
        """
        if statistics is None:
            statistics = ClassStatistics.create_empty(self.project_features(pooled_features[:0]))
        updated_statistics = self._add_images(statistics, pooled_features, labels)
        calibration = self._get_calibration(labels.device)
        if has_drifted:
            calibration = calibration._replace(temperature_losses=torch.zeros_like(calibration.temperature_losses))
        if fold_results := self._cross_validate(statistics, pooled_features, labels):
            held_out_labels, losses, known_scores = map(torch.cat, zip(*fold_results, strict=True))
            class_ids, indices = held_out_labels.unique(return_inverse=True)
            known_scales = self.refit(updated_statistics, head_classes).compute_known_scales(class_ids)
            known_ratios = known_scores / known_scales[indices]
            calibration = update_calibration(calibration, held_out_labels, losses, known_ratios)
        return self.refit(updated_statistics, head_classes, calibration)

    def remove_classes(self, class_ids: Collection[int], head_classes: HeadClasses) -> Self:
        """Create the readout without the means, counts, calibration and rows of `class_ids`.

        The caller must remove the same classes from the heads. It may keep or delete a head that has no class left.

        Args:
            class_ids: The classes to remove.
            head_classes: The class ids of each head, before the removal.

        Raises:
            ValueError: If `class_ids` contains a class that is not learned, or all learned classes.
        """
        learned_ids, removed_ids = set(chain(*head_classes)), set(class_ids)
        if not removed_ids < learned_ids:
            raise ValueError(
                f"class_ids must be some, but not all, of the learned classes {sorted(learned_ids)}, "
                f"got {sorted(removed_ids)}"
            )
        statistics = self.get_statistics(head_classes)
        if set(statistics.class_ids.tolist()) != learned_ids:
            raise ValueError("classes cannot be removed from a model whose tasks reuse class ids")
        create_ids = statistics.class_ids.new_tensor
        kept_classes = [[class_id for class_id in ids if class_id not in removed_ids] for ids in head_classes]
        return self.refit(
            select_classes(statistics, create_ids(list(learned_ids - removed_ids))),
            [ids for ids in kept_classes if ids],
            self._get_calibration(self.bias.device).drop_classes(create_ids(list(removed_ids))),
        )

    def _get_calibration(self, device: torch.device) -> Calibration:
        if not hasattr(self, "known_quantiles"):
            return Calibration.create_empty(device)
        return Calibration(*map(self.get_buffer, Calibration._fields))

    def _add_images(self, statistics: ClassStatistics, pooled_features: Tensor, labels: Tensor) -> ClassStatistics:
        for start in range(0, len(labels), IMAGE_CHUNK_SIZE):
            rows = slice(start, start + IMAGE_CHUNK_SIZE)
            statistics = add_images(statistics, self.project_features(pooled_features[rows]), labels[rows])
        return statistics

    def _cross_validate(
        self, statistics: ClassStatistics, pooled_features: Tensor, labels: Tensor
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the labels, the temperature losses and the known scores of the held-out images of each fold."""
        fold_count = max(FOLD_COUNT, math.ceil(len(labels) / MAX_FOLD_SIZE))
        # The position in the order of the labels spreads each class evenly over the folds.
        folds = labels.argsort(stable=True).argsort() % fold_count
        results: list[tuple[Tensor, Tensor, Tensor]] = []
        for fold in range(fold_count):
            is_training = folds != fold
            # The only image of a new class cannot be held out.
            is_held_out = ~is_training & torch.isin(labels, torch.cat([statistics.class_ids, labels[is_training]]))
            if not is_held_out.any() or sum(len(result[0]) for result in results) >= MIN_HELD_OUT_COUNT:
                continue
            fold_statistics = self._add_images(statistics, pooled_features[is_training], labels[is_training])
            readout = self.refit(fold_statistics, [fold_statistics.class_ids.tolist()])
            logits, known_scores = readout.compute_confidence_terms(self.project_features(pooled_features[is_held_out]))
            targets = torch.searchsorted(fold_statistics.class_ids, labels[is_held_out])
            losses = compute_temperature_losses(logits, targets, int(fold_statistics.counts.sum()))
            results.append((labels[is_held_out], losses, known_scores))
        return results


def _stack_rows(scores: Tensor, heads: Sequence[StageHead]) -> Tensor:
    """Shift `scores`, shape [batch_size, num_rows], to a maximum of 0, and arrange them like the logits of `heads`."""
    # The clamp keeps every learned class above the masked classes.
    scores = (scores - scores.amax(dim=1, keepdim=True)).clamp(min=MASKED_LOGIT / 10)
    return stack_logits(scores.split([len(head.class_ids) for head in heads], dim=1))
