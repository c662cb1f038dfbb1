"""Probabilities, the known score and its threshold."""

import math
from pathlib import Path

import pytest
import torch

from avalanche_esn_muc import load_model
from avalanche_esn_muc.models.confidence import get_known_threshold, predict_with_confidence
from avalanche_esn_muc.models.gaussians import GaussianReadout
from avalanche_esn_muc.models.heads import StageHead
from avalanche_esn_muc.models.ridge import RidgeReadout
from tests.models.support import make_clusters
from tests.support import make_benchmark, train_strategy


@pytest.mark.parametrize("method", ["esn", "muc-lwf"])
def test_model_without_readout_returns_softmax_and_maximum_logit(method):
    model, images = train_strategy(method).model.eval(), torch.randn(5, 3, 8, 8)
    scores, stage, _ = model.predict(images)
    torch.testing.assert_close(predict_with_confidence(model, images), (scores.softmax(1), scores.amax(1), stage))
    assert get_known_threshold(model) == -math.inf


def test_format_1_model_returns_softmax_and_no_threshold():
    model, images = load_model(Path(__file__).parents[1] / "saved/esn-plus-format-1"), torch.randn(5, 3, 8, 8)
    assert predict_with_confidence(model, images).probabilities.equal(model(images).softmax(dim=1))
    assert get_known_threshold(model) == -math.inf


@pytest.mark.parametrize("method", ["esn-plus", "muc-plus"])
def test_probabilities_follow_the_prediction_and_ignore_the_rest_of_the_batch(method):
    model, images = train_strategy(method, make_benchmark([[0, 2], [2, 5]])).model.eval(), torch.randn(50, 3, 8, 8)
    # Heads that often overrule the readout.
    model.readout.head_weight.fill_(100)
    actual = predict_with_confidence(model, images)
    assert actual.probabilities.argmax(dim=1).equal(model(images).argmax(dim=1))
    assert actual.probabilities[:, [1, 3, 4]].count_nonzero() == 0
    torch.testing.assert_close(actual.probabilities.sum(dim=1), torch.ones(50))
    expected = tuple(field[:1] for field in actual)
    torch.testing.assert_close(predict_with_confidence(model, images[:1]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["ridge", "gaussian"])
def test_readout_is_calibrated_on_new_images_of_all_stages(kind):
    features, labels = make_clusters([800] * 8, 24, noise=2)
    features, is_training = features.float(), torch.arange(6400) % 800 < 250
    readout = GaussianReadout({})
    if kind == "ridge":
        readout = RidgeReadout.create_unfitted(torch.zeros(24), torch.randn(24, 64))
    head_classes, statistics = [], None
    for class_ids in ([0, 1, 2, 3], [4, 5, 6]):
        head_classes.append(class_ids)
        rows = is_training & torch.isin(labels, torch.tensor(class_ids))
        readout = readout.add_stage(statistics, features[rows], labels[rows], head_classes)
        statistics = readout.get_statistics(head_classes)
    readout.pool_features = lambda features: features
    heads, is_test = list(map(StageHead, head_classes)), ~is_training & (labels < 7)
    scores = readout.compute_features(features) @ readout.weight.T + readout.bias
    probabilities, known_score = readout.compute_confidence(features, heads, scores)
    confidence, prediction = probabilities[is_test].max(dim=1)
    assert float(confidence.mean()) == pytest.approx(float((prediction == labels[is_test]).float().mean()), abs=0.05)
    is_known = (known_score >= readout.get_known_threshold()).float()
    assert 0.9 < is_known[is_test].mean() < 0.97 and is_known[labels == 7].mean() < is_known[is_test].mean()
