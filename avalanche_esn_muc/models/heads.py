"""Per-stage heads, and the conversion of their logits to scores over all classes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

MASKED_LOGIT = -1e4
"""The score of a class without a logit. Its softmax is exactly zero, and a loss over it is finite."""

SELECTION_MARGIN = 1e-3
"""The minimum difference between the best score of the selected stage and the scores of the other stages."""


class StageHead(nn.Module):
    """The classifier of one stage.

    Attributes:
        classes: The sorted class ids, shape [num_classes]. Logit i belongs to `classes[i]`.
        class_ids: The same ids as a list, which can be read without synchronizing the device.
    """

    classes: Tensor

    def __init__(self, class_ids: Sequence[int]) -> None:
        super().__init__()
        self.class_ids = sorted(class_ids)
        self.register_buffer("classes", torch.tensor(self.class_ids))


class Prediction(NamedTuple):
    """The outputs of a model for a batch.

    Attributes:
        scores: Shape [batch_size, num_classes]. Column i is class id i, and the argmax is the predicted class.
        stage: The index of the selected stage, shape [batch_size]. It is -1 if the model has no heads.
        logits: The logits of each head, padded with `MASKED_LOGIT`, shape [batch_size, num_stages, max_classes].
    """

    scores: Tensor
    stage: Tensor
    logits: Tensor


def stack_logits(logits: Sequence[Tensor]) -> Tensor:
    """Pad and stack one [batch_size, num_classes] tensor per stage to shape [batch_size, num_stages, max_classes]."""
    max_classes = max(stage_logits.shape[1] for stage_logits in logits)
    return torch.stack([pad_logits(stage_logits, max_classes) for stage_logits in logits], dim=1)


def pad_logits(logits: Tensor, num_classes: int) -> Tensor:
    """Pad the 2D tensor `logits` with `MASKED_LOGIT` to at least `num_classes` columns."""
    return F.pad(logits, (0, max(0, num_classes - logits.shape[1])), value=MASKED_LOGIT)


def mask_stages(logits: Tensor, stage_mask: Tensor | None) -> Tensor:
    """Set `logits`, shape [batch_size, num_stages, max_classes], to `MASKED_LOGIT` where `stage_mask` is False."""
    return logits if stage_mask is None else logits.where(stage_mask[:, :, None], MASKED_LOGIT)


def scatter_logits(logits: Tensor, heads: Sequence[StageHead], num_classes: int) -> Tensor:
    """Move each head's logits to the columns of their class ids. A class in several heads gets its maximum.

    Args:
        logits: Shape [batch_size, len(heads), max_classes].
        heads: The heads that computed `logits`.
        num_classes: The number of output columns.

    Returns:
        Shape [batch_size, num_classes], with `MASKED_LOGIT` for the classes of no head.
    """
    values = logits.flatten(1)
    # Padding is scattered to column 0, where it never exceeds a logit.
    columns = pad_sequence([head.classes for head in heads], batch_first=True).flatten().expand_as(values)
    return values.new_full((values.shape[0], num_classes), MASKED_LOGIT).scatter_reduce(1, columns, values, "amax")


def enforce_selected_stage(logits: Tensor, selected_stage: Tensor) -> Tensor:
    """Shift the logits of unselected stages so that the argmax lies in `selected_stage`.

    Args:
        logits: Shape [batch_size, num_stages, max_classes].
        selected_stage: Stage indices, shape [batch_size].

    Returns:
        Logits of the same shape. The selected stage's maximum exceeds the others' by at least `SELECTION_MARGIN`.
    """
    maxima, index = logits.amax(dim=2), selected_stage[:, None]
    excess = (maxima - maxima.gather(1, index) + SELECTION_MARGIN).clamp(min=0).scatter(1, index, 0.0)
    return logits - excess[:, :, None]


def compute_negative_energy(logits: Tensor) -> Tensor:
    """Compute the negative free energy at T = 1 (ESN, Eq. 9) of `logits`, shape [..., num_classes], as shape [...]."""
    return logits.logsumexp(dim=-1)
