"""Class means and the low-rank scatter matrix."""

import pytest
import torch

from avalanche_esn_muc.models.class_statistics import ClassStatistics, add_images
from tests.models.support import estimate_statistics, make_clusters

parametrize_seed = pytest.mark.parametrize("seed", range(4))


def compute_deviations(features, labels):
    return features - torch.stack([features[labels == label].mean(dim=0) for label in labels])


def compute_spanned_fraction(statistics, rows):
    _, singular_values, basis = torch.linalg.svd(statistics.components, full_matrices=False)
    return (rows @ basis[singular_values > 1e-6].T).square().sum(dim=1) / rows.square().sum(dim=1)


def add_in_random_stages(features, labels):
    statistics = ClassStatistics.create_empty(features)
    for rows in torch.randperm(len(labels)).split([1, 25, 2, len(labels) - 28]):
        statistics = add_images(statistics, features[rows], labels[rows])
    return statistics


@parametrize_seed
def test_counts_means_and_trace_are_exact_in_any_order(seed):
    torch.manual_seed(seed)
    features, labels = make_clusters([1, 0, 40, 19], 30)
    statistics = add_in_random_stages(features, labels)
    assert statistics.class_ids.tolist() == [0, 2, 3] and statistics.counts.tolist() == [1, 40, 19]
    torch.testing.assert_close(
        statistics.means, torch.stack([features[labels == label].mean(0) for label in (0, 2, 3)])
    )
    torch.testing.assert_close(
        statistics.compute_scatter().trace(), compute_deviations(features, labels).square().sum()
    )


@parametrize_seed
def test_scatter_is_exact_at_full_rank(seed, exact_statistics):
    torch.manual_seed(seed)
    features, labels = make_clusters([1, 40, 19], 30)
    deviations = compute_deviations(features, labels)
    torch.testing.assert_close(add_in_random_stages(features, labels).compute_scatter(), deviations.T @ deviations)


@pytest.mark.parametrize("feature_dim", [40, 300])
def test_scatter_matches_probabilistic_pca(feature_dim):
    features, labels = make_clusters([50, 50], feature_dim)
    deviations = compute_deviations(features, labels)
    _, singular_values, basis = torch.linalg.svd(deviations, full_matrices=False)
    eigenvalues, floor = singular_values[:5] ** 2, singular_values[5:].square().sum() / (feature_dim - 5)
    expected = basis[:5].T * (eigenvalues - floor) @ basis[:5] + floor * torch.eye(feature_dim).double()
    for actual in (
        estimate_statistics(features, labels),
        ClassStatistics.from_exact_scatter(*estimate_statistics(features, labels)[:3], deviations.T @ deviations),
    ):
        torch.testing.assert_close(actual.compute_scatter(), expected)


@parametrize_seed
def test_components_span_no_image_even_if_it_is_an_outlier(seed):
    torch.manual_seed(seed)
    features, labels = make_clusters([50, 50], 500)
    features[0] += 3 * torch.randn(500)
    fractions = compute_spanned_fraction(estimate_statistics(features, labels), compute_deviations(features, labels))
    assert fractions[0] < 0.25 and fractions.max() < 0.4 and fractions.mean() < 0.1


def test_update_with_one_outlier_does_not_store_it():
    features, labels = make_clusters([100], 500)
    outlier = 10 * torch.randn(1, 500).double()
    statistics = add_images(estimate_statistics(features, labels), outlier, labels[:1])
    assert len(statistics.components) == 5 and compute_spanned_fraction(statistics, outlier) < 0.05


def test_fewer_than_ten_images_have_no_components():
    assert estimate_statistics(*make_clusters([2, 7], 30)).components.shape == (0, 30)
