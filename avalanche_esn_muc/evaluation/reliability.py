"""The agreement between confidence and accuracy."""

from typing import Any

import torch
from torch import Tensor

BIN_COUNT = 15


def describe_reliability(confidences: Tensor, is_correct: Tensor) -> dict[str, Any]:
    """Compute the expected calibration error (Guo et al. 2017, Eq. 3) over `BIN_COUNT` bins of equal width.

    Args:
        confidences: The probability of each image's predicted class, shape [num_images].
        is_correct: Whether each prediction is correct, shape [num_images].

    Returns:
        `expected_calibration_error`, and `reliability_bins` with the `image_count`, mean `confidence` and `accuracy`
        of each non-empty bin, as JSON values.
    """
    confidences = confidences.double()
    bin_indices = (confidences * BIN_COUNT).ceil().clamp(1, BIN_COUNT)
    bins = [
        {
            "image_count": int(mask.sum()),
            "confidence": float(confidences[mask].mean()),
            "accuracy": float(is_correct[mask].mean(dtype=torch.float64)),
        }
        for mask in bin_indices == bin_indices.unique()[:, None]
    ]
    error = sum(each["image_count"] * abs(each["accuracy"] - each["confidence"]) for each in bins) / len(confidences)
    return {"expected_calibration_error": error, "reliability_bins": bins}
