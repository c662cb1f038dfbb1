"""Removal of classes from a trained model."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from avalanche_esn_muc.models.heads import StageHead
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.utils.rng import fork_seeded_rng

REMOVED_CLASS_NAME = ""
"""The entry of a removed class in `class_names`. It keeps the id reserved, and no directory can have this name."""


def remove_classes(model: StagedModel[Any], class_ids: Collection[int]) -> None:
    """Delete the names, head rows and statistics of `class_ids` in place, and each head that has no other class.

    Args:
        model: A model on the CPU.
        class_ids: Some, but not all, of its learned classes. The other classes keep their ids.
    """
    head_classes = [head.class_ids for head in model.stages]
    readout = model.readout if model.has_readout else None
    model.readout = None if readout is None else readout.remove_classes(class_ids, head_classes)
    kept_classes = [[class_id for class_id in ids if class_id not in class_ids] for ids in head_classes]
    heads = [
        _select_head_classes(model, head, ids) for head, ids in zip(model.stages, kept_classes, strict=True) if ids
    ]
    model.heads = nn.ModuleList(heads).train(model.training)
    model.num_classes = max(head.class_ids[-1] for head in heads) + 1
    model.class_names = [
        REMOVED_CLASS_NAME if class_id in class_ids else name for class_id, name in enumerate(model.class_names)
    ]


def _select_head_classes(model: StagedModel[Any], head: StageHead, class_ids: Sequence[int]) -> StageHead:
    """Return a head with the weights of `head`, restricted to `class_ids`."""
    if class_ids == head.class_ids:
        return head
    with fork_seeded_rng("remove_classes"):
        new_head: StageHead = model.create_head(class_ids)
    rows = head.classes.new_tensor([head.class_ids.index(class_id) for class_id in class_ids])
    state = head.state_dict()
    new_head.load_state_dict(
        {name: _select_rows(state[name], value.shape, rows) for name, value in new_head.state_dict().items()}
    )
    return new_head


def _select_rows(tensor: Tensor, shape: Sequence[int], rows: Tensor) -> Tensor:
    """Select `rows` along the class dimension, which is the one in which `tensor` differs from `shape`, if any."""
    for dim, size in enumerate(shape):
        if tensor.shape[dim] != size:
            return tensor.index_select(dim, rows)
    return tensor
