"""The mapping from task labels to stages, for task-incremental evaluation."""

from collections.abc import Sequence
from itertools import combinations

import torch
from avalanche.benchmarks import DatasetExperience
from torch import Tensor


def get_task_labels(experience: DatasetExperience) -> set[int]:
    """Return the task labels of `experience`.

    Raises:
        ValueError: If its samples have no task label, or all experiences of its benchmark have the same one.
    """
    labels = getattr(experience.dataset, "targets_task_labels", None)
    benchmark = getattr(experience.logging().origin_stream, "benchmark", None)
    labels_by_experience = list(getattr(benchmark, "task_labels", ()))
    is_constant = len(labels_by_experience) > 1 and len(set().union(*labels_by_experience)) == 1
    if labels is None or not labels.use_in_getitem or is_constant:
        raise ValueError(
            "use_task_labels=True requires a benchmark with distinct task labels. Create it with task_labels=True, "
            "return_task_id=True or task_incremental_benchmark."
        )
    return {int(label) for label in labels.uniques}


class TaskIndex:
    """The task labels of each stage.

    Attributes:
        labels_of_stage: The task labels by stage index. A stage that is missing, as in a loaded model, has its index.
    """

    def __init__(self) -> None:
        self.labels_of_stage: dict[int, set[int]] = {}

    def get_labels(self, stage_index: int) -> set[int]:
        """Return the task labels of stage `stage_index`."""
        return self.labels_of_stage.get(stage_index, {stage_index})

    def compute_stage_mask(self, task_labels: Tensor, stage_count: int) -> Tensor:
        """Return whether each stage learned each image's task, shape [batch_size, stage_count]."""
        mask = torch.zeros(len(task_labels), stage_count, dtype=torch.bool, device=task_labels.device)
        for stage_index in range(stage_count):
            for label in self.get_labels(stage_index):
                mask[:, stage_index] |= task_labels == label
        return mask

    def find_reusing_stages(self, head_classes: Sequence[Sequence[int]]) -> set[int]:
        """Return the stages that reuse a class id of an earlier stage of another task, given each stage's class ids."""
        return {
            second
            for first, second in combinations(range(len(head_classes)), 2)
            if set(head_classes[first]) & set(head_classes[second])
            if self.get_labels(first) != self.get_labels(second)
        }
