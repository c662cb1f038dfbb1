"""The data loader arguments of `train` and `eval`."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from torch.utils.data import DataLoader

WORKER_OPTIONS = ("num_workers", "pin_memory", "persistent_workers")
EVAL_OPTIONS = (*WORKER_OPTIONS, "collate_fn", "shuffle")
TRAIN_OPTIONS = (*EVAL_OPTIONS, "drop_last")
ALL_OPTIONS = frozenset(signature(DataLoader).parameters) | {"ffcv_args"}


def check_loader_options(arguments: Mapping[str, Any], supported_names: tuple[str, ...]) -> None:
    """Raise `TypeError` for a loader option that is set but not in `supported_names`. Other names are for plugins."""
    for name in sorted(ALL_OPTIONS.intersection(arguments).difference(supported_names)):
        if arguments[name] is not None and arguments[name] is not False:
            raise TypeError(
                f"the loader argument {name} is not supported, because the strategy samples and batches the images "
                f"itself. The supported arguments are {', '.join(supported_names)}."
            )
