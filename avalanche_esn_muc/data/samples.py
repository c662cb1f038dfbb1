"""The format of samples and batches, and the labels that a dataset really returns."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor
from torch.utils.data import default_collate

from avalanche_esn_muc.utils.avalanche_compat import detach_image_transforms
from avalanche_esn_muc.utils.rng import fork_seeded_rng

type Collate = Callable[[list[Any]], Any]

BATCH_FORMAT = (
    "a batch must be a sequence of tensors (images, labels, ...), where labels are integer class ids of shape "
    "[batch_size] or class probabilities of shape [batch_size, num_classes]"
)
PROBABILITY_TOLERANCE = 1e-2


def convert_to_class_ids(labels: Tensor) -> Tensor:
    """Map class ids, shape [batch_size], or soft targets, shape [batch_size, num_classes], to int64 class ids."""
    return labels.argmax(dim=1) if labels.ndim == 2 else labels.long()


def has_custom_collate(dataset: AvalancheDataset) -> bool:
    """Return whether a batch of `dataset` may differ from its stacked samples, in order or in values."""
    return dataset.collate_fn is not default_collate


def replace_collate(dataset: AvalancheDataset, collate_fn: Collate | None) -> AvalancheDataset:
    """Return a shallow copy of `dataset` that has `collate_fn`, or `dataset` itself if `collate_fn` is None."""
    if collate_fn is not None:
        dataset = copy(dataset)
        dataset.collate_fn = collate_fn
    return dataset


def collate_unmixed(collate_fn: Collate, samples: list[Any]) -> Any:
    """Apply `collate_fn`. If it returns soft targets, as MixUp does, mix each sample with itself only."""
    batch = collate_fn(samples)
    if collate_fn is default_collate or batch[1].ndim != 2:
        return batch
    pairs = [collate_fn([sample, sample]) for sample in samples]
    return [torch.stack([item[0] for item in column]) for column in zip(*pairs, strict=True)]


def load_probe_batch(dataset: AvalancheDataset, index: int = 0) -> Sequence[Tensor]:
    """Return a batch of two copies of sample `index`, without advancing any global random number generator.

    Raises:
        TypeError: If the batch is not a sequence of at least two tensors.
        ValueError: If `dataset` is empty, or the labels are neither class ids nor class probabilities.
    """
    if len(dataset) == 0:
        raise ValueError("the experience has no images")
    with fork_seeded_rng("probe"):
        sample = dataset[index]
        try:
            batch = dataset.collate_fn([sample, sample])
        except TypeError as error:
            raise TypeError(f"{BATCH_FORMAT}, got a sample of {_describe_types(sample)} ({error})") from error
    if not isinstance(batch, list | tuple) or len(batch) < 2 or not all(isinstance(item, Tensor) for item in batch):
        raise TypeError(f"{BATCH_FORMAT}, got {_describe_types(batch)} from a sample of {_describe_types(sample)}")
    labels = batch[1].cpu().double()
    is_distribution = labels.ndim == 2 and labels.shape[1] > 1
    errors = labels.sum(dim=1) - 1 if is_distribution else labels - labels.round()
    if not (is_distribution or labels.ndim == 1) or (errors.abs() > PROBABILITY_TOLERANCE).any():
        raise ValueError(f"{BATCH_FORMAT}, got labels of shape {list(labels.shape)} that start with {labels[0]}")
    return batch


def read_class_ids(dataset: AvalancheDataset) -> list[int]:
    """Return the class id that each sample of `dataset` has in a batch.

    `dataset.targets` ignores a `target_transform`, and reading every sample would decode every image. Therefore three
    samples of each value of `targets` are read, and all samples only if those of one value disagree.
    """
    detached = None if has_custom_collate(dataset) else detach_image_transforms(dataset)

    def read_class_id(index: int) -> int:
        match detached and detached[0][index]:
            case [_, int(label), *_]:
                return label
        return int(convert_to_class_ids(load_probe_batch(dataset, index)[1])[0])

    try:
        targets = [int(target) for target in dataset.targets]
    except AttributeError, TypeError, ValueError:
        targets = list(range(len(dataset)))
    indices_by_target = defaultdict(list)
    for index, target in enumerate(targets):
        indices_by_target[target].append(index)
    class_id_of_target = {}
    with fork_seeded_rng("probe"):
        for target, indices in indices_by_target.items():
            class_ids = {read_class_id(index) for index in {indices[0], indices[len(indices) // 2], indices[-1]}}
            if len(class_ids) > 1:
                return [read_class_id(index) for index in range(len(dataset))]
            (class_id_of_target[target],) = class_ids
    return [class_id_of_target[target] for target in targets]


def _describe_types(value: Any) -> str:
    is_sequence = isinstance(value, list | tuple)
    return f"({', '.join(type(item).__name__ for item in value)})" if is_sequence else type(value).__name__
