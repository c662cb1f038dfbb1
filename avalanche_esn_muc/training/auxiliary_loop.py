"""The optimization loop of the training phases that run outside a strategy's epochs and trigger no plugin hooks."""

from collections.abc import Callable, Iterable

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.progress import track_progress


def minimize_loss[Batch](
    compute_loss: Callable[[Batch], Tensor],
    batches: Iterable[Batch],
    *,
    optimizer: Optimizer,
    compute_lr_factor: Callable[[int], float],
    step_count: int,
    description: str,
    average_gradients: bool = True,
) -> None:
    """Take one optimizer step per batch. Only the parameters of `optimizer` receive gradients, and none keeps one.

    Args:
        compute_loss: Maps a batch to a scalar loss.
        batches: The batches of all epochs.
        optimizer: A new optimizer.
        compute_lr_factor: Maps a step index to a multiplier of the initial learning rate, as in `LambdaLR`.
        step_count: The number of batches, for the progress bar.
        description: The label of the progress bar.
        average_gradients: Whether to average gradients over ranks. Pass False if every rank has all of the data.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    scheduler = LambdaLR(optimizer, compute_lr_factor)
    try:
        for batch in track_progress(batches, description, step_count):
            optimizer.zero_grad()
            compute_loss(batch).backward(inputs=parameters)
            if average_gradients:
                distributed.all_reduce_mean([parameter.grad for parameter in parameters if parameter.grad is not None])
            optimizer.step()
            scheduler.step()
    finally:
        optimizer.zero_grad()
