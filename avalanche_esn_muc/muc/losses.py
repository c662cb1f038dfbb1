"""The losses of the MUC paper, as functions on tensors. K is the number of side classifiers."""

import torch
from torch import Tensor
from torch.nn import functional as F


def discrepancy_loss(logits: Tensor) -> Tensor:
    """Compute the L1 distance between probabilities, summed over pairs of side classifiers (Eq. 3 and 4).

    Args:
        logits: Shape [batch_size, K, num_classes].

    Returns:
        A scalar, averaged over the batch and, as in the authors' code, over the classes.
    """
    probabilities = logits.softmax(dim=2)
    distances = (probabilities[:, :, None] - probabilities[:, None, :]).abs().mean(dim=(0, 3))
    return distances.sum() / 2


def side_loss(logits: Tensor, targets: Tensor, ood_logits: Tensor, weight: float = 1.0) -> Tensor:
    """Compute the summed cross-entropy of the side classifiers (Eq. 2) minus their discrepancy on OOD images (Eq. 5).

    Args:
        logits: The logits of the task's images, shape [batch_size, K, num_classes].
        targets: Indices into the last dimension of `logits`, shape [batch_size].
        ood_logits: The logits of OOD images, shape [ood_batch_size, K, num_classes].
        weight: The weight of the discrepancy. 0 gives the ablation of Table 2.

    Returns:
        A scalar.
    """
    side_count = logits.shape[1]
    cross_entropy = F.cross_entropy(logits.flatten(0, 1), targets.repeat_interleave(side_count))
    return side_count * cross_entropy - weight * discrepancy_loss(ood_logits)


def adjust_replay_logits(logits: Tensor, class_ids: Tensor, new_classes: Tensor, old_class_count: int) -> Tensor:
    """Add to the new classes the log ratio of their frequency to that of the old ones (Menon et al. 2021).

    A replay batch has more images of each new class than of each old one. With this offset in the loss, the logits
    themselves need not encode that prior, which would favor the new classes at test time.

    Args:
        logits: Shape [batch_size, num_classes], indexed by class id.
        class_ids: The labels of the batch, shape [batch_size].
        new_classes: The class ids of the current task, shape [num_new_classes].
        old_class_count: The number of the other learned classes.
    """
    new_count = (class_ids[:, None] == new_classes).sum()
    new_frequency = new_count.clamp(min=1) / len(new_classes)
    old_frequency = (len(class_ids) - new_count).clamp(min=1) / old_class_count
    offset = torch.log(new_frequency / old_frequency).expand(len(logits), len(new_classes))
    return logits.index_add(1, new_classes, offset)


def distillation_loss(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Compute the KL divergence of the main heads (Eq. 12) plus the mean of the side heads (Eq. 13), as in Eq. 14.

    Args:
        logits: Shape [batch_size, 1 + K, num_old_classes], with the main heads first.
        teacher_logits: The logits of the teacher, with the same shape.
        temperature: The softmax temperature.

    Returns:
        A scalar.
    """
    student, teacher = (F.log_softmax(values / temperature, dim=2) for values in (logits, teacher_logits))
    divergences = F.kl_div(student, teacher, reduction="none", log_target=True).sum(dim=2).mean(dim=0)
    return divergences[0] + divergences[1:].sum() / max(1, len(divergences) - 1)
