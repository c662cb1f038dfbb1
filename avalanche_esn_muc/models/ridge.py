"""Ridge regression from the tokens of a frozen encoder to the classes.

The random features before the regression follow RanPAC (McDonnell et al. 2023).
"""

import math
from itertools import chain
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_esn_muc.models.class_statistics import ClassStatistics
from avalanche_esn_muc.models.readout import HeadClasses, Readout
from avalanche_esn_muc.models.stored_names import stored_as

RIDGE_ALPHA = 2.0
"""The penalty, for features with a squared norm near 2."""
RELATIVE_JITTER = 1e-6
"""The fraction of the Gram matrix's trace that is added to the penalty, to exceed the rounding error of float32."""
SCORE_SCALE = 15.0
"""The multiplier of the regression's outputs."""
DISJOINT_HEAD_WEIGHT, OVERLAPPING_HEAD_WEIGHT = 0.25, 1.0
"""The multiplier of the heads' logits if no two heads have a class in common, and if all have the same classes."""
MAX_HEAD_WEIGHT_PER_IMAGE = 1 / 50
"""Bounds that multiplier by the mean number of images per class and head, because a head overfits a few images."""
LOGIT_LINEAR_RANGE = 3.0
"""A regression estimates probabilities rather than logits, so scores beyond this are compressed logarithmically."""
MIN_VARIANCE, MIN_KNOWN_SCALE = 1e-12, 1e-6

HALF_NORMAL_MEAN, HALF_NORMAL_STD = math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi)


def pool_tokens(tokens: Tensor) -> Tensor:
    """Concatenate the first token, which is the class token, and the mean of all tokens.

    Args:
        tokens: Shape [batch_size, num_tokens, embed_dim].

    Returns:
        Shape [batch_size, 2 * embed_dim], in float32.
    """
    return torch.cat([tokens[:, 0].float(), tokens.mean(dim=1, dtype=torch.float32)], dim=1)


def project_random_features(pooled_tokens: Tensor, center: Tensor, projection: Tensor) -> Tensor:
    """Concatenate the unit vector from `center` and the standardized absolute values of its random projections.

    Since the unit vector is among the features, the absolute value spans the same functions as a ReLU.

    Args:
        pooled_tokens: Shape [batch_size, pooled_dim].
        center: Shape [pooled_dim].
        projection: Standard normal samples, shape [pooled_dim, num_random_features].

    Returns:
        Shape [batch_size, pooled_dim + num_random_features].
    """
    direction = F.normalize(pooled_tokens - center, dim=1)
    return _append_magnitudes(direction, (direction @ projection).abs())


def _append_magnitudes(direction: Tensor, magnitudes: Tensor) -> Tensor:
    scale = HALF_NORMAL_STD * math.sqrt(max(1, magnitudes.shape[1]))
    return torch.cat([direction, (magnitudes - HALF_NORMAL_MEAN) / scale], dim=1)


def smooth_small_class_means(statistics: ClassStatistics, projection: Tensor) -> Tensor:
    """Return the class means, where those of small classes depend on their mean unit vector only.

    Each mean random feature is one more equation in the unit vectors of a class. If there are as many equations as
    unknowns, they are replaced by their expectation for unit vectors that deviate isotropically from their mean.
    """
    pooled_dim, random_feature_count = projection.shape
    direction = statistics.means[:, :pooled_dim]
    std = (1 - direction.square().sum(dim=1, keepdim=True)).clamp(min=MIN_VARIANCE).sqrt()
    ratio = direction @ projection / (std * math.sqrt(2))
    folded_normal_mean = std * (HALF_NORMAL_MEAN * (-ratio.square()).exp() + math.sqrt(2) * ratio * ratio.erf())
    is_small = (statistics.counts[:, None] - 1) * pooled_dim <= random_feature_count
    return torch.where(is_small, _append_magnitudes(direction, folded_normal_mean), statistics.means)


def solve_ridge(statistics: ClassStatistics) -> Tensor:
    """Compute the weights of the regression, shape [num_classes, feature_dim], in the dual form.

    To balance the classes, the target of a class is sqrt(mean class size / class size) on its images, and 0 elsewhere.
    """
    _, counts, means, components, residual_scatter = statistics
    # The Gram matrix of the features is rows.T @ rows + residual_scatter * I.
    rows = torch.cat([means * counts.sqrt()[:, None], components])
    kernel = rows @ rows.T
    kernel.diagonal().add_(residual_scatter + RIDGE_ALPHA + RELATIVE_JITTER * kernel.diagonal().sum())
    targets = counts.mean().sqrt() * torch.eye(len(rows), len(counts)).to(rows)
    weight: Tensor = torch.linalg.solve(kernel, targets).T @ rows
    return weight


class RidgeReadout(Readout):
    """The ridge classifier. Its known score is its highest score.

    Attributes:
        center: The mean pooled tokens of the first stage, shape [pooled_dim].
        projection: The random projection, shape [pooled_dim, num_random_features].
    """

    center: Tensor = stored_as("centre")
    projection: Tensor

    @classmethod
    def create_unfitted(cls, center: Tensor, projection: Tensor) -> Self:
        """Create a readout that has only its feature map, for `add_stage` or `refit`."""
        return cls({"centre": center, "projection": projection})

    def pool_features(self, features: Tensor) -> Tensor:
        return pool_tokens(features)

    def project_features(self, pooled_features: Tensor) -> Tensor:
        return project_random_features(pooled_features, self.center, self.projection)

    def fit_classifier(self, statistics: ClassStatistics) -> dict[str, Tensor]:
        means = smooth_small_class_means(statistics, self.projection)
        weight = SCORE_SCALE * solve_ridge(statistics._replace(means=means))
        feature_map = {"centre": self.center, "projection": self.projection}
        return feature_map | {"weight": weight, "bias": weight.new_zeros(len(weight)), "means": means}

    def compute_head_weight(self, head_classes: HeadClasses, image_count: float) -> float:
        # A head can only compare its own classes, so its logits are more informative the more classes the heads share.
        class_ids = list(chain(*head_classes))
        overlap = (len(class_ids) / len(set(class_ids)) - 1) / max(1, len(head_classes) - 1)
        weight = DISJOINT_HEAD_WEIGHT + overlap * (OVERLAPPING_HEAD_WEIGHT - DISJOINT_HEAD_WEIGHT)
        return min(weight, image_count / len(class_ids) * MAX_HEAD_WEIGHT_PER_IMAGE)

    def compute_confidence_terms(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        scores = F.linear(inputs, self.weight, self.bias)
        return LOGIT_LINEAR_RANGE * (scores / LOGIT_LINEAR_RANGE).asinh(), scores.amax(dim=1)

    def compute_known_scales(self, class_ids: Tensor) -> Tensor:
        # The scores of a class shrink as similar classes are added, about in proportion to the score of its mean.
        means = self.get_buffer("means")[torch.searchsorted(self.get_buffer("class_ids"), class_ids)]
        return self.compute_confidence_terms(means)[1].clamp(min=MIN_KNOWN_SCALE)

    def migrate_statistics(self, row_class_ids: Tensor) -> ClassStatistics:
        class_ids = row_class_ids.unique()
        counts, sums = self.get_buffer("counts")[class_ids], self.get_buffer("sums")[class_ids]
        means = sums / counts[:, None]
        return ClassStatistics.from_exact_scatter(class_ids, counts, means, self.get_buffer("gram") - sums.T @ means)
