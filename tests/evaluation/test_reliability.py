"""The expected calibration error."""

import pytest
import torch

from avalanche_esn_muc.evaluation.reliability import describe_reliability


def test_calibration_error_matches_a_loop_over_the_bins():
    confidences = torch.cat([torch.rand(200), torch.ones(3)])
    is_correct = torch.rand(203) < confidences.square()
    pairs = list(zip(confidences.tolist(), is_correct.tolist(), strict=True))
    gaps = [sum(hit - value for value, hit in pairs if index / 15 < value <= (index + 1) / 15) for index in range(15)]
    reliability = describe_reliability(confidences, is_correct)
    assert reliability["expected_calibration_error"] == pytest.approx(sum(map(abs, gaps)) / 203)
    assert sum(each["image_count"] for each in reliability["reliability_bins"]) == 203
