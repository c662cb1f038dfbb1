"""The equations of the ESN paper, as functions on tensors."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_esn_muc.models.heads import compute_negative_energy

AnchorForm = Literal["code", "paper"]

VALUE_CHUNK_SIZE = 2**23
TEMPERATURE_CHUNK_SIZE = 32
BOUND_MARGIN = 1e-3


def anchor_loss(logits: Tensor, anchor: float, form: AnchorForm = "code") -> Tensor:
    """Compute the mean squared distance between the energy and `anchor` (Eq. 7).

    Args:
        logits: The unpadded logits of one head, shape [batch_size, num_classes].
        anchor: The target energy Δ.
        form: "paper" uses the free energy -logsumexp(logits), as printed, so a head learns to assign the same energy to
            every image. "code" uses -logsumexp(-logits), as in the authors' code, which leaves the maximum logit free.

    Returns:
        A scalar.
    """
    energy = -compute_negative_energy(logits if form == "paper" else -logits)
    return (energy - anchor).square().mean()


def compute_negative_energy_at(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Compute the negative free energy of each stage at each temperature (Eq. 9).

    Args:
        logits: Shape [batch_size, num_stages, max_classes].
        temperatures: Shape [num_temperatures].

    Returns:
        Shape [num_temperatures, batch_size, num_stages].
    """
    scale, maxima = temperatures[:, None, None], logits.amax(dim=2)
    shifted_logits = (logits - maxima[:, :, None]).movedim(2, 0).contiguous()
    # Terms below exp(-60) do not change a sum of at least 1, and underflow is slow on a CPU.
    return maxima + scale * (shifted_logits[:, None] / scale).clamp(min=-60).exp().sum(dim=0).log()


def select_stage_at(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Select the stage with the lowest energy at each temperature (Eq. 1).

    Args:
        logits: Shape [batch_size, num_stages, max_classes].
        temperatures: Shape [num_temperatures].

    Returns:
        Stage indices, shape [num_temperatures, batch_size].
    """
    return compute_negative_energy_at(logits, temperatures).argmax(dim=2)


def select_stage_by_vote(logits: Tensor, temperature_pool: Tensor) -> Tensor:
    """Select the stage that the most temperatures select (Eq. 10). The maximum logit breaks a tie.

    Args:
        logits: Shape [batch_size, num_stages, max_classes].
        temperature_pool: Shape [pool_size]. Zeros are ignored. If all entries are zero, the vote uses T = 1.

    Returns:
        Stage indices, shape [batch_size].
    """
    is_valid = temperature_pool > 0
    selections = F.one_hot(select_stage_at(logits, temperature_pool.where(is_valid, 1.0)), logits.shape[1])
    vote_counts = (selections * (is_valid | ~is_valid.any())[:, None, None]).sum(dim=0)
    return logits.amax(dim=2).where(vote_counts == vote_counts.amax(dim=1, keepdim=True), -torch.inf).argmax(dim=1)


def count_latest_stage_selections(logits: Tensor, candidates: Tensor) -> Tensor:
    """Count the images for which each candidate temperature selects the last stage (Algorithm 1, line 13).

    Args:
        logits: Shape [num_images, num_stages, max_classes].
        candidates: Temperatures, shape [num_candidates].

    Returns:
        Counts, shape [num_candidates].
    """
    last_stage = logits.shape[1] - 1
    image_chunk_size = max(1, VALUE_CHUNK_SIZE // (TEMPERATURE_CHUNK_SIZE * logits.shape[1] * logits.shape[2]))
    counts = torch.zeros_like(candidates, dtype=torch.long)
    chunks = list(zip(candidates.split(TEMPERATURE_CHUNK_SIZE), counts.split(TEMPERATURE_CHUNK_SIZE), strict=True))
    for logit_chunk in logits.split(image_chunk_size):
        for temperatures, chunk_counts in chunks:
            # The negative energy increases with the temperature, so the chunk's extremes decide most images.
            lower, upper = compute_negative_energy_at(logit_chunk, torch.stack(temperatures.aminmax()))
            is_decided = lower[:, last_stage] > upper[:, :last_stage].amax(dim=1) + BOUND_MARGIN
            is_ambiguous = ~is_decided & (upper[:, last_stage] >= lower[:, :last_stage].amax(dim=1) - BOUND_MARGIN)
            selected_stages = select_stage_at(logit_chunk[is_ambiguous], temperatures)
            chunk_counts += is_decided.sum() + (selected_stages == last_stage).sum(dim=1)
    return counts
