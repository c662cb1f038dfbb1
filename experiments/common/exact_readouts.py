"""The readouts of format version 1, whose statistics are exact, as the baseline of the current ones."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_esn_muc.models import gaussians, ridge
from avalanche_esn_muc.models.readout import HeadClasses

RIDGE_ALPHAS = (0.1, 0.3, 1.0)
GAUSSIAN_HEAD_WEIGHT = 0.4


def fit_exact_ridge(
    readout: ridge.RidgeReadout, pooled_features: Tensor, labels: Tensor, head_classes: HeadClasses
) -> tuple[ridge.RidgeReadout, Tensor]:
    """Fit the regression on the feature map of `readout`, with the penalty of the highest marginal likelihood.

    Returns:
        The readout, and the within-class scatter matrix that its statistics determine.
    """
    features, (class_ids, indices) = readout.project_features(pooled_features), labels.unique(return_inverse=True)
    one_hot_labels, gram = F.one_hot(indices).float(), features.T @ features
    counts, sums = one_hot_labels.sum(dim=0), one_hot_labels.T @ features
    targets, fits = sums * (counts.mean() / counts).sqrt()[:, None], []
    for alpha in torch.tensor(RIDGE_ALPHAS) + ridge.RELATIVE_JITTER * gram.trace():
        factor = torch.linalg.cholesky(gram + alpha * torch.eye(len(gram)))
        weight = torch.cholesky_solve(targets.T, factor).T
        residual_fraction = (1 - (weight * targets).sum() / len(labels)).clamp(min=ridge.RELATIVE_JITTER)
        fits.append(((factor.diagonal().square() / alpha).log().sum() + len(labels) * residual_fraction.log(), weight))
    rows = torch.searchsorted(class_ids, torch.tensor([class_id for ids in head_classes for class_id in ids]))
    weight = ridge.SCORE_SCALE * min(fits, key=lambda fit: float(fit[0]))[1][rows]
    # Format 1 does not bound the weight of heads that have few images.
    head_weight = torch.tensor(readout.compute_head_weight(head_classes, torch.inf))
    buffers = {"centre": readout.center, "projection": readout.projection, "head_weight": head_weight}
    buffers |= {"weight": weight, "bias": torch.zeros(len(rows))}
    return ridge.RidgeReadout(buffers), gram - sums.T @ (sums / counts[:, None])


def fit_exact_gaussians(
    tasks: Sequence[tuple[Tensor | None, Tensor, Tensor]],
) -> tuple[gaussians.GaussianReadout, Tensor]:
    """Fit one Gaussian per class and task, with the whole scatter matrix compensated for drift.

    Args:
        tasks: For each task, the features of its images before it (None for the first) and after it, and their labels.

    Returns:
        The readout, and its scatter matrix plus that of its means.
    """
    feature_dim, image_count = tasks[0][1].shape[1], 0
    means, scatter = torch.zeros(0, feature_dim), torch.zeros(feature_dim, feature_dim)
    for old_features, features, labels in tasks:
        if old_features is not None:
            linear_map, offset, residuals = gaussians.fit_drift(old_features, features)
            means = means @ linear_map + offset
            scatter = linear_map.T @ scatter @ linear_map + residuals.T @ residuals * image_count / len(labels)
        class_ids, indices = labels.unique(return_inverse=True)
        task_means = torch.stack([features[labels == class_id].mean(dim=0) for class_id in class_ids])
        deviations = features - task_means[indices]
        means, scatter = torch.cat([means, task_means]), scatter + deviations.T @ deviations
        image_count += len(labels)
    grand_mean, covariance = means.mean(dim=0), gaussians.estimate_covariance(scatter, image_count)
    weight = gaussians.SCORE_SCALE * torch.linalg.solve(covariance, (means - grand_mean).T).T
    bias = -(weight * (means + grand_mean)).sum(dim=1) / 2
    buffers = {"weight": weight, "bias": bias, "head_weight": torch.tensor(GAUSSIAN_HEAD_WEIGHT)}
    return gaussians.GaussianReadout(buffers), scatter + (means - grand_mean).T @ (means - grand_mean)
