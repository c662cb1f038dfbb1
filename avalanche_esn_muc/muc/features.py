"""Feature extraction over a whole dataset."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from avalanche_esn_muc.data.batches import BATCH_SIZE
from avalanche_esn_muc.data.device_loader import iterate_device_batches
from avalanche_esn_muc.data.samples import convert_to_class_ids
from avalanche_esn_muc.utils import distributed


@torch.no_grad()
def extract_features(
    dataset: Any, encode: Callable[[Tensor], Tensor], device: torch.device, num_workers: int
) -> tuple[Tensor, Tensor]:
    """Apply `encode` to the images of `dataset`. Every rank gets the whole result, on `device`.

    Returns:
        The features, shape [num_images, ...], and the class ids that arrived in the same batches, shape [num_images].
    """
    # The shard of a small dataset may be empty, and torch.cat ignores an empty 1D tensor.
    features, class_ids = [torch.empty(0, device=device)], [torch.empty(0, dtype=torch.long)]
    for images, labels, *_ in iterate_device_batches(dataset, "Extracting features", BATCH_SIZE, device, num_workers):
        features.append(encode(images))
        class_ids.append(convert_to_class_ids(labels).cpu())
    all_class_ids = distributed.all_gather_tensor(torch.cat(class_ids))
    return distributed.all_gather_tensor(torch.cat(features)), all_class_ids.to(device)
