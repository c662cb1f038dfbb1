"""Class probabilities, and the score that separates the learned classes from unknown ones."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from avalanche_esn_muc.models.staged_model import StagedModel


class ConfidentPrediction(NamedTuple):
    """The outputs of `predict_with_confidence` for a batch.

    Attributes:
        probabilities: Shape [batch_size, num_classes]. Column i is class id i, and the argmax is the predicted class.
        known_score: Shape [batch_size]. It is higher for images that are more similar to the learned classes.
        stage: The index of the selected stage, shape [batch_size].
    """

    probabilities: Tensor
    known_score: Tensor
    stage: Tensor


def predict_with_confidence(model: StagedModel[Any], images: Tensor) -> ConfidentPrediction:
    """Classify `images`, shape [batch_size, channels, height, width], with a trained `model` in eval mode.

    Without a calibrated readout, the probabilities are the softmax of the scores. Without any readout, `known_score`
    is the score of the predicted class. The function is traceable with a dynamic batch size.
    """
    features = model.forward_features(images)
    scores, stage, _ = model.forward_head(features)
    return ConfidentPrediction(*compute_confidence(model, features, scores), stage)


def compute_confidence(model: StagedModel[Any], features: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `probabilities` and the `known_score` for the `scores` that `model` computed from `features`."""
    if model.readout is None or not model.has_readout:
        return scores.softmax(dim=1), scores.amax(dim=1)
    return model.readout.compute_confidence(features, model.stages, scores)


def get_known_threshold(model: StagedModel[Any]) -> float:
    """Return the lowest `known_score` of an image that counts as known. It is -inf if `model` is not calibrated."""
    return model.readout.get_known_threshold() if model.readout is not None and model.has_readout else -math.inf
