"""Class means and a low-rank within-class scatter matrix, which is all that a readout stores of its images.

An exact scatter matrix spans the features of its images, and so identifies them unless they far outnumber the features.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

IMAGES_PER_COMPONENT = 20
"""The number of images for which the scatter matrix gains one principal component."""
MAX_LEVERAGE = 0.25
"""An image is excluded from the components if its squared coefficients in them sum to more than this."""


class ClassStatistics(NamedTuple):
    """The mean of each class, and the pooled scatter `components.T @ components + residual_scatter * I`.

    Attributes:
        class_ids: Sorted, shape [num_classes].
        counts: The number of images of each class, shape [num_classes].
        means: Shape [num_classes, feature_dim].
        components: The leading principal components of the deviations from the class means, scaled, shape
            [rank, feature_dim].
        residual_scatter: The scatter that is not in `components`, per feature, as a scalar.
    """

    class_ids: Tensor
    counts: Tensor
    means: Tensor
    components: Tensor
    residual_scatter: Tensor

    @classmethod
    def create_empty(cls, features: Tensor) -> Self:
        """Create the statistics of no images, with the width, dtype and device of the 2D tensor `features`."""
        rows = features.new_zeros(0, features.shape[1])
        return cls(rows[:, 0].long(), rows[:, 0], rows, rows, rows.new_zeros(()))

    @classmethod
    def from_exact_scatter(cls, class_ids: Tensor, counts: Tensor, means: Tensor, scatter: Tensor) -> Self:
        """Reduce `scatter`, shape [feature_dim, feature_dim], to the rank that its number of images allows."""
        eigenvalues, eigenvectors = (part.to(scatter) for part in torch.linalg.eigh(_move_off_mps(scatter)))
        rank = compute_rank(round(float(counts.sum())))
        components = (eigenvectors * eigenvalues.clamp(min=0).sqrt()).flip(1).T[:rank]
        components = components * compute_shrinkage(components, scatter.trace())
        return cls(class_ids, counts, means, components, compute_residual_scatter(components, scatter.trace()))

    def compute_scatter(self) -> Tensor:
        """Compute the pooled within-class scatter matrix, shape [feature_dim, feature_dim]."""
        scatter = self.components.T @ self.components
        scatter.diagonal().add_(self.residual_scatter)
        return scatter


def compute_rank(image_count: int) -> int:
    """Return the number of components that `image_count` images add."""
    return (image_count + IMAGES_PER_COMPONENT // 2) // IMAGES_PER_COMPONENT


def compute_left_singular_vectors(rows: Tensor, rank: int) -> Tensor:
    """Compute the leading `rank` left singular vectors of `rows` as columns, from the smaller of its Gram matrices."""
    is_wide = len(rows) <= rows.shape[1]
    eigenvectors = torch.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows).eigenvectors.flip(1)[:, :rank]
    vectors: Tensor = eigenvectors if is_wide else torch.linalg.qr(rows @ eigenvectors).Q
    return vectors


def compute_shrinkage(components: Tensor, trace: Tensor) -> Tensor:
    """Compute the factors, shape [rank, 1], that subtract the mean dropped eigenvalue from each principal component.

    The residual scatter adds it back in every direction, as in probabilistic PCA (Tipping and Bishop 1999).
    """
    eigenvalues, dropped_count = components.square().sum(dim=1, keepdim=True), components.shape[1] - len(components)
    if dropped_count <= 0:
        return torch.ones_like(eigenvalues)
    mean_dropped_eigenvalue = (trace - eigenvalues.sum()).clamp(min=0) / dropped_count
    return (1 - mean_dropped_eigenvalue / eigenvalues.clamp(min=torch.finfo(trace.dtype).tiny)).clamp(min=0).sqrt()


def compute_residual_scatter(components: Tensor, trace: Tensor) -> Tensor:
    """Compute the isotropic scatter that brings the trace of `components.T @ components` to `trace`."""
    return (trace - components.square().sum()).clamp(min=0) / components.shape[1]


def exclude_outliers(coefficients: Tensor, memberships: Tensor) -> Tensor:
    """Remove the images above `MAX_LEVERAGE` from the components, each of which would otherwise be nearly one image.

    Args:
        coefficients: The weight of each image's deviation in each component, shape [num_images, rank].
        memberships: The one-hot class of each image, shape [num_classes, num_images].

    Returns:
        The new coefficients. In a class with an outlier they sum to 0, which cancels the class mean: the deviations of
        the other images from it sum to minus that of the outlier.
    """
    is_outlier = coefficients.square().sum(dim=1) > MAX_LEVERAGE
    inliers = (memberships * ~is_outlier)[memberships[:, is_outlier].any(dim=1)]
    mean_coefficients = inliers @ coefficients / inliers.sum(dim=1, keepdim=True).clamp(min=1)
    return coefficients * ~is_outlier[:, None] - inliers.T @ mean_coefficients


def add_images(statistics: ClassStatistics, features: Tensor, labels: Tensor) -> ClassStatistics:
    """Add images of new or known classes. Counts, means and the scatter's trace are exact.

    Args:
        statistics: The statistics of the earlier images.
        features: Shape [num_images, feature_dim].
        labels: Class ids, shape [num_images].
    """
    class_ids, indices = torch.cat([statistics.class_ids, labels]).unique(return_inverse=True)
    old_indices, new_indices = indices.split([len(statistics.class_ids), len(labels)])
    old_counts = features.new_zeros(len(class_ids)).index_copy(0, old_indices, statistics.counts)[:, None]
    old_means = features.new_zeros(len(class_ids), features.shape[1]).index_copy(0, old_indices, statistics.means)
    memberships = F.one_hot(new_indices, len(class_ids)).to(features).T
    new_counts = memberships.sum(dim=1, keepdim=True)
    counts, new_means = old_counts + new_counts, memberships @ features / new_counts.clamp(min=1)
    shifts = new_means - old_means
    # The outer products of these deviations include the scatter between the old and the new mean of each class.
    deviations = features - (new_means - (old_counts / counts).sqrt() * shifts)[new_indices]
    rows, old_rank = torch.cat([statistics.components, deviations]), len(statistics.components)
    coefficients = compute_left_singular_vectors(_move_off_mps(rows), old_rank + compute_rank(len(labels))).to(rows)
    trace = rows.square().sum()
    shrinkage = compute_shrinkage(coefficients.T @ rows, trace)
    coefficients[old_rank:] = exclude_outliers(coefficients[old_rank:], memberships)
    components = shrinkage * (coefficients.T @ rows)
    residual_scatter = statistics.residual_scatter + compute_residual_scatter(components, trace)
    return ClassStatistics(
        class_ids, counts[:, 0], old_means + new_counts / counts * shifts, components, residual_scatter
    )


def select_classes(statistics: ClassStatistics, class_ids: Tensor) -> ClassStatistics:
    """Keep the classes in `class_ids`, and scale the scatter to their number of images."""
    is_kept = torch.isin(statistics.class_ids, class_ids)
    counts = statistics.counts[is_kept]
    fraction = counts.sum() / statistics.counts.sum()
    scatter = statistics.components * fraction.sqrt(), statistics.residual_scatter * fraction
    return ClassStatistics(statistics.class_ids[is_kept], counts, statistics.means[is_kept], *scatter)


def _move_off_mps(matrix: Tensor) -> Tensor:
    """Return `matrix` on a device that implements `torch.linalg.eigh`."""
    return matrix.cpu() if matrix.is_mps else matrix
