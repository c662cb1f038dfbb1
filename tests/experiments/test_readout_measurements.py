"""The baselines and the update schedules of the readout experiments."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from avalanche_esn_muc.benchmarks.splits import merge_classes
from avalanche_esn_muc.models import gaussians, ridge
from experiments import plus_updates
from experiments.common import exact_readouts
from tests.models.support import make_clusters


def test_exact_ridge_is_a_regression_with_one_of_the_penalties():
    features, labels = make_clusters([20, 20], 6)
    readout = ridge.RidgeReadout.create_unfitted(torch.zeros(6), torch.randn(6, 4))
    readout.head_weight, inputs = torch.zeros(()), readout.project_features(features.float())
    actual, _ = exact_readouts.fit_exact_ridge(readout, features.float(), labels, [[0, 1]])
    fits = [Ridge(alpha, fit_intercept=False).fit(inputs, np.eye(2)[labels]) for alpha in exact_readouts.RIDGE_ALPHAS]
    assert any(np.allclose(actual.weight / ridge.SCORE_SCALE, fit.coef_, atol=1e-3) for fit in fits)


def test_exact_gaussians_without_drift_match_discriminant_analysis():
    features, labels = make_clusters([500] * 4, 3)
    first, second = features.float().split(1000)
    actual, _ = exact_readouts.fit_exact_gaussians([(None, first, labels[:1000]), (second, second, labels[1000:])])
    scores = (features.float() @ actual.weight.T + actual.bias) / gaussians.SCORE_SCALE
    expected = LinearDiscriminantAnalysis().fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(scores.softmax(dim=1), expected, atol=0.01)


@pytest.mark.parametrize(
    ("split", "stage_count"), [(plus_updates.split_all_classes, 12), (plus_updates.split_single_classes, 13)]
)
def test_update_schedule_contains_each_image_once(split, stage_count):
    images = {str(label): list(range(100 * label, 100 * label + 50)) for label in range(40)}
    stages = split(images)
    assert len(stages) == stage_count
    assert {name: sorted(sources) for name, sources in merge_classes(stages).items()} == images
