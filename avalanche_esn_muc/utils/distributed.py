"""Collective communication under `torchrun`. With a single process, each collective is a no-op."""

import atexit
import os
import pickle
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from avalanche_esn_muc.utils.avalanche_compat import allow_loggers_on_all_ranks


def init_distributed(device: torch.device) -> torch.device:
    """Initialize the process group if `torchrun` started this process, and return the device of this rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return device
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if device.index is None else device.index)
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        # A script that creates a logger after its first strategy would otherwise fail under torchrun only.
        # StagedStrategy disables the loggers of the other ranks.
        allow_loggers_on_all_ranks()
    return device


def get_world_size() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    """Return the index of this process."""
    return dist.get_rank() if get_world_size() > 1 else 0


def is_main() -> bool:
    """Return whether this is rank 0, the only process that logs and writes results."""
    return get_rank() == 0


def get_shard_indices(item_count: int) -> range:
    """Return the indices of this rank's shard. Shards are contiguous, in rank order, and differ in size by up to 1."""
    return range(item_count * get_rank() // get_world_size(), item_count * (get_rank() + 1) // get_world_size())


def all_gather_object[T](value: T) -> list[T]:
    """Return the `value` of every rank, in rank order."""
    if get_world_size() == 1:
        return [value]
    # Avalanche replaces torch.distributed's unpickler with one that cannot read tensors, so they are sent as bytes.
    messages = [b""] * get_world_size()
    dist.all_gather_object(messages, pickle.dumps(value))
    return [pickle.loads(message) for message in messages]


def broadcast_object[T](value: T) -> T:
    """Return the `value` of rank 0."""
    return all_gather_object(value)[0]


def barrier() -> None:
    """Block until every rank has called this function."""
    all_gather_object(None)


def all_gather_tensor(tensor: Tensor) -> Tensor:
    """Concatenate the `tensor` of every rank along dimension 0, whose size may differ between ranks."""
    return tensor if get_world_size() == 1 else torch.cat(all_gather_object(tensor.detach().cpu())).to(tensor.device)


@torch.no_grad()
def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` in place with those of rank 0."""
    if get_world_size() > 1:
        for tensor in tensors:
            buffer = tensor.contiguous()
            dist.broadcast(buffer, 0)
            tensor.copy_(buffer)


@torch.no_grad()
def all_reduce_sum(tensors: Sequence[Tensor], weight: float = 1.0) -> None:
    """Overwrite each tensor with the sum over ranks of `weight * tensor`, in a single collective."""
    if get_world_size() > 1 and tensors:
        buffer = torch.cat([tensor.reshape(-1) for tensor in tensors]) * weight
        dist.all_reduce(buffer)
        for tensor, total in zip(tensors, buffer.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))


def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    """Overwrite each tensor with its mean over ranks."""
    all_reduce_sum(tensors, 1 / get_world_size())


def sync_batch_norm_stats(model: nn.Module) -> None:
    """Average over ranks the running statistics of the normalization layers that are in training mode."""
    buffers = (item for module in model.modules() if module.training for item in module.named_buffers(recurse=False))
    all_reduce_mean([buffer for name, buffer in buffers if name.startswith("running_")])
