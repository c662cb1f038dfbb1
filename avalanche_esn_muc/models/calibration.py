"""The softmax temperature and the threshold of the known score, from summaries of held-out images by class.

A stage can measure its own classes only, and stages differ in difficulty. So each class keeps a summary, and the
temperature and the threshold are selected over all classes.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

INVERSE_TEMPERATURES = torch.logspace(-3, 2, 201)
"""The candidate multipliers of the logits. Saved models depend on this grid."""
TEMPERATURE_PRIOR_WEIGHT = 0.1
"""The weight of the squared log temperature, relative to the loss of one image. It decides if the losses are flat."""
VALUE_CHUNK_SIZE = 2**22
QUANTILE_COUNT = 50
REJECTION_RATE = 0.065
"""The fraction of the held-out images of learned classes whose known score is below the threshold."""
OLD_QUANTILE_WEIGHT = 1 / 3
"""The weight of the stored quantiles of a known class, where its new images have the remaining weight."""
MAX_CLASS_WEIGHT = 20
"""Classes are weighted by their number of held-out images up to this count, and equally above it."""


class Calibration(NamedTuple):
    """Summaries of held-out images, with one row per class.

    Attributes:
        calibrated_class_ids: Shape [num_classes].
        held_out_counts: The number of images in the last stage that contained the class, shape [num_classes].
        temperature_losses: The mean cross-entropy at each of `INVERSE_TEMPERATURES`, shape [num_classes, 201].
        known_quantiles: Evenly spaced quantiles of the known score, in units of `Readout.compute_known_scales`,
            shape [num_classes, QUANTILE_COUNT].
    """

    calibrated_class_ids: Tensor
    held_out_counts: Tensor
    temperature_losses: Tensor
    known_quantiles: Tensor

    @classmethod
    def create_empty(cls, device: torch.device) -> Self:
        """Create the summaries of no classes."""
        losses, quantiles = (
            torch.zeros(0, size, device=device) for size in (len(INVERSE_TEMPERATURES), QUANTILE_COUNT)
        )
        return cls(losses[:, 0].long(), losses[:, 0], losses, quantiles)

    def drop_classes(self, class_ids: Tensor) -> Calibration:
        """Return the summaries of the classes that are not in `class_ids`."""
        is_kept = ~torch.isin(self.calibrated_class_ids, class_ids)
        return Calibration(*(field[is_kept] for field in self))


def compute_temperature_losses(logits: Tensor, targets: Tensor, image_count: int) -> Tensor:
    """Compute the cross-entropy of each image at each of `INVERSE_TEMPERATURES`.

    The targets are smoothed as in Platt (1999), because the best temperature is 0 if no image is misclassified.

    Args:
        logits: Shape [num_images, num_classes].
        targets: Column indices, shape [num_images].
        image_count: The number of images that the classifier has learned.

    Returns:
        Shape [num_images, len(INVERSE_TEMPERATURES)].
    """
    scales, gaps = INVERSE_TEMPERATURES.to(logits), logits - logits.amax(dim=1, keepdim=True)
    target_gaps = gaps.gather(1, targets[:, None]).lerp(gaps.mean(dim=1, keepdim=True), 1 / (image_count + 2))
    chunks = gaps.split(max(1, VALUE_CHUNK_SIZE // (len(scales) * gaps.shape[1])))
    return torch.cat([(chunk[:, :, None] * scales).logsumexp(dim=1) for chunk in chunks]) - scales * target_gaps


def compute_quantiles(values: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """Return the weighted quantiles of the 1D tensor `values` at `levels` in (0, 1), without interpolation."""
    sorted_values, order = values.sort()
    return sorted_values[torch.searchsorted(weights[order].cumsum(dim=0), levels * weights.sum())]


def update_calibration(calibration: Calibration, labels: Tensor, losses: Tensor, known_ratios: Tensor) -> Calibration:
    """Update the summaries of the classes in `labels`, and keep the others.

    The losses of a known class are replaced, because they were measured on a classifier with fewer images. Its
    quantiles are mixed, so that a stage of easy images does not raise the threshold above those of the earlier stages.

    Args:
        calibration: The summaries of the earlier stages.
        labels: The class ids of the held-out images, shape [num_images].
        losses: The result of `compute_temperature_losses`.
        known_ratios: The known score of each image divided by the scale of its class, shape [num_images].
    """
    class_ids = labels.unique()
    levels = (torch.arange(QUANTILE_COUNT, device=labels.device) + 0.5) / QUANTILE_COUNT
    rows = []
    for class_id in class_ids:
        is_new, is_old = labels == class_id, calibration.calibrated_class_ids == class_id
        old_ratios, new_ratios = calibration.known_quantiles[is_old].flatten(), known_ratios[is_new]
        old_weights = torch.full_like(old_ratios, OLD_QUANTILE_WEIGHT / QUANTILE_COUNT)
        new_weights = torch.full_like(new_ratios, (1 - OLD_QUANTILE_WEIGHT) / len(new_ratios))
        quantiles = compute_quantiles(
            torch.cat([old_ratios, new_ratios]), torch.cat([old_weights, new_weights]), levels
        )
        rows.append((is_new.sum(), losses[is_new].mean(dim=0), quantiles))
    summaries = class_ids, *(torch.stack(column).float() for column in zip(*rows, strict=True))
    return Calibration(*map(torch.cat, zip(calibration.drop_classes(class_ids), summaries, strict=True)))


def select_inverse_temperature(calibration: Calibration) -> Tensor:
    """Return the candidate with the lowest loss over all classes, as a scalar. It is 1 without held-out images."""
    candidates = INVERSE_TEMPERATURES.to(calibration.temperature_losses)
    losses = calibration.held_out_counts.clamp(max=MAX_CLASS_WEIGHT) @ calibration.temperature_losses
    return candidates[(losses + TEMPERATURE_PRIOR_WEIGHT * candidates.log().square()).argmin()].clone()


def select_known_threshold(calibration: Calibration, known_scales: Tensor) -> Tensor:
    """Return the `REJECTION_RATE` quantile of the known score over all classes. It is -inf without held-out images.

    Args:
        calibration: The summaries.
        known_scales: The current unit of each class's quantiles, shape [num_classes].
    """
    if not len(known_scales):
        return known_scales.new_tensor(-math.inf)
    scores = (calibration.known_quantiles * known_scales[:, None]).flatten()
    weights = calibration.held_out_counts.clamp(max=MAX_CLASS_WEIGHT).repeat_interleave(QUANTILE_COUNT)
    return compute_quantiles(scores, weights, weights.new_tensor([REJECTION_RATE])).reshape(())
