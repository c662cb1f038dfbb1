"""The identity of a class in a readout's statistics, when tasks may reuse class ids."""

from typing import Any

from torch import Tensor

from avalanche_esn_muc.training.protocol import StagedStrategyProtocol, StrategyProtocol

STAGE_KEY_STRIDE = 2**32
"""It exceeds every class id."""


def create_statistics_keys(strategy: StrategyProtocol[Any], labels: Tensor) -> tuple[list[list[int]], Tensor]:
    """Return the keys under which a readout stores the classes of each head, and `labels` of the last stage as keys.

    A key is the class id, plus an offset if an earlier task uses that id for a different class.
    """
    head_classes = [head.class_ids for head in strategy.model.stages]
    if not (isinstance(strategy, StagedStrategyProtocol) and strategy.use_task_labels):
        return head_classes, labels
    reusing_stages = strategy.task_index.find_reusing_stages(head_classes)
    offsets = [STAGE_KEY_STRIDE * index * (index in reusing_stages) for index in range(len(head_classes))]
    keys = [[class_id + offset for class_id in ids] for ids, offset in zip(head_classes, offsets, strict=True)]
    return keys, labels + offsets[-1]
