"""Class-conditional Gaussians in feature space, with compensation for the drift of the extractor.

The linear drift model follows LDC (Gomez-Villa et al. 2024). Applying it to the covariance follows AdaGauss
(Rypeść et al. 2024).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_esn_muc.models.class_statistics import ClassStatistics
from avalanche_esn_muc.models.layer_means import compute_signed_root
from avalanche_esn_muc.models.readout import HeadClasses, Readout

SCORE_SCALE = 0.25
"""The multiplier of the log densities."""
HEAD_WEIGHT = 0.2
"""The multiplier of the heads' logits."""
DRIFT_LOADING = 0.03
"""The diagonal loading of the drift regression, per unit of `feature_dim / num_images`."""
MIN_LOADING = 1e-3
MIN_VARIANCE = 1e-6


def add_diagonal_loading(scatter: Tensor, fraction: Tensor | float) -> Tensor:
    """Return the square matrix `scatter` with `fraction` of its mean diagonal entry added to the diagonal."""
    return scatter.diagonal_scatter(scatter.diagonal() + fraction * scatter.diagonal().mean().clamp(min=MIN_VARIANCE))


def fit_drift(old_features: Tensor, new_features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit the affine ridge regression `new_features ≈ old_features @ linear_map + offset`, shrunk toward the identity.

    Args:
        old_features: The features of the current task's images before the task, shape [num_images, feature_dim].
        new_features: The features of the same images after the task, with the same shape.

    Returns:
        `linear_map`, `offset` and the residuals. These are leave-one-out residuals, because a regression with more
        features than images fits its training data exactly.
    """
    image_count, feature_dim = old_features.shape
    old_mean, mean_drift = old_features.mean(dim=0), (new_features - old_features).mean(dim=0)
    inputs, targets = old_features - old_mean, new_features - old_features - mean_drift
    gram = add_diagonal_loading(inputs.T @ inputs, DRIFT_LOADING * feature_dim / image_count + MIN_LOADING)
    pseudoinverse = torch.linalg.solve(gram, inputs.T)
    slope, leverage = pseudoinverse @ targets, (inputs * pseudoinverse.T).sum(dim=1, keepdim=True) + 1 / image_count
    residuals = (targets - inputs @ slope) / (1 - leverage).clamp(min=MIN_VARIANCE)
    return slope.diagonal_scatter(slope.diagonal() + 1), mean_drift - old_mean @ slope, residuals


def compensate_drift(statistics: ClassStatistics, old_features: Tensor, new_features: Tensor) -> ClassStatistics:
    """Transform `statistics` by the result of `fit_drift`, and add the variance of its residuals to the scatter."""
    linear_map, offset, residuals = fit_drift(old_features, new_features)
    _, counts, means, components, residual_scatter = statistics
    # Only traces are added, because these two matrices would span the features of the current task's images.
    trace = residual_scatter * linear_map.square().sum() + residuals.square().sum() * counts.sum() / len(residuals)
    return statistics._replace(
        means=means @ linear_map + offset, components=components @ linear_map, residual_scatter=trace / len(linear_map)
    )


def estimate_covariance(scatter: Tensor, image_count: float) -> Tensor:
    """Compute the covariance of `scatter`, shrunk toward a spherical one when there are few images per feature."""
    shrinkage = (len(scatter) / image_count) ** 2
    return add_diagonal_loading(scatter / image_count, shrinkage + MIN_LOADING) / (1 + shrinkage)


class GaussianReadout(Readout):
    """Linear discriminant analysis with uniform class priors.

    The scores are `SCORE_SCALE` times the log densities, up to a constant. The known score is the largest projection
    of an image onto the direction of a class mean, both whitened and relative to the mean of the class means.

    Attributes:
        grand_mean: The mean of the class means, shape [feature_dim].
    """

    grand_mean: Tensor

    def pool_features(self, features: Tensor) -> Tensor:
        return compute_signed_root(features)

    def fit_classifier(self, statistics: ClassStatistics) -> dict[str, Tensor]:
        covariance = estimate_covariance(statistics.compute_scatter(), float(statistics.counts.sum()))
        # Centering leaves differences between scores unchanged, and reduces rounding error.
        grand_mean = statistics.means.mean(dim=0)
        weight = SCORE_SCALE * torch.linalg.solve(covariance, (statistics.means - grand_mean).T).T
        bias = -(weight * (statistics.means + grand_mean)).sum(dim=1) / 2
        return {"weight": weight, "bias": bias, "grand_mean": grand_mean}

    def compute_head_weight(self, head_classes: HeadClasses, image_count: float) -> float:
        return HEAD_WEIGHT

    def compute_confidence_terms(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        products = F.linear(inputs - self.grand_mean, self.weight) / SCORE_SCALE
        # The squared norms of the whitened class means follow from the definition of the bias.
        squared_norms = (-2 / SCORE_SCALE * (self.bias + self.weight @ self.grand_mean)).clamp(min=MIN_VARIANCE)
        log_densities = products - squared_norms / 2
        # An image far from all classes has extreme densities, so they are standardized across the classes. The second
        # term keeps the result from being constant if there are two classes.
        deviations = log_densities - log_densities.mean(dim=1, keepdim=True)
        variance = deviations.square().mean(dim=1, keepdim=True) + squared_norms.mean() / len(self.bias) ** 2
        return deviations * variance.rsqrt(), (products * squared_norms.rsqrt()).amax(dim=1)

    def migrate_statistics(self, row_class_ids: Tensor) -> ClassStatistics:
        # Format 1 has one mean per row and only the total count, so all rows are taken to have equal counts.
        row_means, row_image_count = self.get_buffer("means"), self.get_buffer("images") / len(row_class_ids)
        class_ids, indices, row_counts = row_class_ids.unique(return_inverse=True, return_counts=True)
        means = F.one_hot(indices).to(row_means).T @ row_means / row_counts[:, None]
        offsets = row_means - means[indices]
        scatter = self.get_buffer("scatter") + row_image_count * offsets.T @ offsets
        return ClassStatistics.from_exact_scatter(class_ids, row_image_count * row_counts, means, scatter)
