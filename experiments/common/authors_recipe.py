"""The details of the ESN authors' code for which the library has no setting."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from torch import Tensor, nn

from avalanche_esn_muc import ESN, ESNModel
from avalanche_esn_muc.esn.energy import select_stage_at
from avalanche_esn_muc.esn.head import ClassAttentionHead
from avalanche_esn_muc.training.optimizers import compute_cosine_factor

NORM_EPS, WEIGHT_STD = 1e-5, 0.02

_create_default_head = ESNModel.create_head


def create_head(model: ESNModel, class_ids: Sequence[int]) -> ClassAttentionHead:
    """Create a head whose linear layers have truncated normal weights and zero biases."""
    head = _create_default_head(model, class_ids)
    for layer in head.modules():
        if isinstance(layer, nn.Linear):
            nn.init.trunc_normal_(layer.weight, std=WEIGHT_STD)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return head


def select_stage(model: ESNModel, logits: Tensor) -> Tensor:
    """Return the stage with the most votes (Eq. 10). A tie selects the lowest stage index."""
    votes = select_stage_at(logits, logits.new_tensor(model.temperatures or [1.0]))
    return nn.functional.one_hot(votes, logits.shape[1]).sum(dim=0).argmax(dim=1)


def compute_epoch_cosine_factor(progress_fraction: float, epoch_count: int) -> float:
    """Return the multiplier of a cosine schedule that steps once per epoch."""
    return compute_cosine_factor(math.floor(round(progress_fraction * epoch_count, 9)) / epoch_count)


@contextmanager
def use_authors_details(epoch_count: int) -> Iterator[None]:
    """Give ESN the authors' head initialization, LayerNorm epsilon, schedule and tie rule within the context."""
    with (
        patch.object(ESNModel, "create_head", create_head),
        patch.object(ESNModel, "select_stage", select_stage),
        patch.object(ESN, "SCHEDULE", partial(compute_epoch_cosine_factor, epoch_count=epoch_count)),
        patch("avalanche_esn_muc.esn.encoder.NORM_EPS", NORM_EPS),
        patch("avalanche_esn_muc.esn.head.NORM_EPS", NORM_EPS),
    ):
        yield
