"""The selection of the temperature and of the threshold from summaries by class."""

import math

import pytest
import torch

from avalanche_esn_muc.models import calibration
from avalanche_esn_muc.models.calibration import Calibration, select_inverse_temperature, select_known_threshold

EMPTY = Calibration.create_empty(torch.device("cpu"))


def summarize(previous, logits, labels, known_ratios):
    losses = calibration.compute_temperature_losses(logits, labels, len(labels))
    return calibration.update_calibration(previous, labels, losses, known_ratios)


@pytest.mark.parametrize("scale", [0.02, 1, 10])
def test_selected_temperature_recovers_the_true_probabilities(scale):
    logits = 2 * torch.randn(4000, 4)
    labels = logits.softmax(dim=1).multinomial(1)[:, 0]
    actual = select_inverse_temperature(summarize(EMPTY, logits / scale, labels, torch.ones(4000)))
    assert float(actual) == pytest.approx(scale, rel=0.1)


def test_confidence_without_errors_follows_the_number_of_images():
    labels = torch.arange(18) % 2
    scale = select_inverse_temperature(summarize(EMPTY, 3 * torch.eye(2)[labels], labels, torch.ones(18)))
    assert float((3 * scale).sigmoid()) == pytest.approx(1 - 1 / 20 / 2, abs=0.005)


def test_threshold_is_the_quantile_over_all_classes_and_stages():
    summaries, ratios = EMPTY, torch.rand(3, 500) + torch.tensor([[0], [0], [1]])
    for label, stage_ratios in zip((0, 1, 0), ratios, strict=True):
        summaries = summarize(summaries, torch.zeros(500, 2), torch.full((500,), label), stage_ratios)
    assert summaries.calibrated_class_ids.tolist() == [1, 0]
    threshold = select_known_threshold(summaries, torch.tensor([1.0, 3.0]))
    rejection_rate = (
        (torch.cat([ratios[1].repeat(3), 3 * ratios[0], 3 * ratios[2].repeat(2)]) < threshold).float().mean()
    )
    assert float(rejection_rate) == pytest.approx(calibration.REJECTION_RATE, abs=0.01)


def test_no_held_out_images_give_unit_temperature_and_no_threshold():
    assert float(select_inverse_temperature(EMPTY)) == pytest.approx(1)
    assert select_known_threshold(EMPTY, torch.zeros(0)) == -math.inf


def test_temperature_losses_equal_smoothed_cross_entropy(monkeypatch):
    monkeypatch.setattr(calibration, "VALUE_CHUNK_SIZE", 3000)
    logits, labels = 5 * torch.randn(11, 4, dtype=torch.float64), torch.randint(4, (11,))
    expected = [
        torch.nn.functional.cross_entropy(scale * logits, labels, reduction="none", label_smoothing=1 / 10)
        for scale in calibration.INVERSE_TEMPERATURES.tolist()
    ]
    torch.testing.assert_close(calibration.compute_temperature_losses(logits, labels, 8), torch.stack(expected, dim=1))
