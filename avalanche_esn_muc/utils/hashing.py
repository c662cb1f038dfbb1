"""Content hashes of tensors and modules."""

import torch
import xxhash
from torch import Tensor, nn


def hash_tensors(*tensors: Tensor, context: str = "") -> str:
    """Return a 128-bit hash of the shapes, dtypes and values of `tensors`, and of `context`."""
    digest = xxhash.xxh3_128(context.encode())
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hash_weights(module: nn.Module) -> str:
    """Return a hash of the parameters and buffers of `module`."""
    return hash_tensors(*module.state_dict().values())


def hash_rows(batch: Tensor, context: str = "") -> list[str]:
    """Return `hash_tensors(row, context=context)` for each row of `batch`."""
    prefix = f"{context}{batch.dtype}{tuple(batch.shape[1:])}".encode()
    digests = []
    for row in batch.detach().cpu().contiguous().flatten(1).view(torch.uint8).numpy():
        digest = xxhash.xxh3_128(prefix)
        digest.update(row.data)
        digests.append(digest.hexdigest())
    return digests
