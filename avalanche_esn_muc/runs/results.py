"""The metrics of a run, and the contents of its results.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from avalanche_esn_muc.evaluation.confusion import describe_counts, merge_counts
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.runs.directory import FORMAT_VERSION
from avalanche_esn_muc.runs.environment import describe_hardware, get_peak_memory_bytes, get_versions
from avalanche_esn_muc.runs.parent_comparison import CountsByExperience, compare_with_parent, list_test_markers
from avalanche_esn_muc.runs.resolution import ResolvedRun
from avalanche_esn_muc.training.metrics import compute_final_accuracy, compute_final_forgetting
from avalanche_esn_muc.training.strategy import StagedStrategy

# The keys belong to the format of results.json and of checkpoints, and must not change when a field is renamed.
_FIELD_NAMES_BY_JSON_KEY = {
    "accuracy_matrix": "accuracy_matrix",
    "stage_accuracy": "stage_accuracies",
    "batch_sizes": "batch_sizes",
    "train_seconds": "train_seconds",
    "eval_seconds": "eval_seconds",
    "energy_histograms": "energy_histograms",
}


@dataclass(kw_only=True)
class RunMetrics:
    """Accumulate the measurements of a run. Each list has one entry per trained or evaluated stage."""

    accuracy_matrix: list[list[float]] = field(default_factory=list)
    """The accuracy on each test experience after each stage."""
    stage_accuracies: list[float | None] = field(default_factory=list)
    """The fraction of test images for which the correct stage was selected, or None where it is undefined."""
    batch_sizes: list[int] = field(default_factory=list)
    """The training batch size."""
    train_seconds: list[float] = field(default_factory=list)
    """The training time, including the finished epochs of interrupted attempts."""
    eval_seconds: list[float] = field(default_factory=list)
    """The evaluation time."""
    energy_histograms: dict[str, Any] = field(default_factory=dict)
    """The result of `EnergyHistogramPlugin.compute_histograms` for the latest evaluation."""

    @property
    def trained_stage_count(self) -> int:
        """The number of stages that this run has trained, not counting those of its parent."""
        return len(self.train_seconds)

    @property
    def evaluated_stage_count(self) -> int:
        """The number of stages that this run has evaluated."""
        return len(self.accuracy_matrix)

    def to_json(self) -> dict[str, Any]:
        """Return the metrics under their stored keys."""
        return {key: getattr(self, field_name) for key, field_name in _FIELD_NAMES_BY_JSON_KEY.items()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Create an instance from the result of `to_json`."""
        return cls(**{field_name: values[key] for key, field_name in _FIELD_NAMES_BY_JSON_KEY.items()})


def create_results(
    strategy: StagedStrategy,
    metrics: RunMetrics,
    run: ResolvedRun,
    parent_counts: CountsByExperience,
    final_counts: CountsByExperience,
) -> dict[str, Any]:
    """Return the contents of results.json for a run whose stages are all trained and evaluated."""
    model, accuracy_matrix = strategy.model, torch.tensor(metrics.accuracy_matrix, dtype=torch.float64)
    parent = compare_with_parent(run, parent_counts, final_counts)
    return {
        "format_version": FORMAT_VERSION,
        "final_accuracy": compute_final_accuracy(accuracy_matrix),
        "final_forgetting": _compute_run_forgetting(accuracy_matrix, parent),
        "seconds": sum(metrics.train_seconds + metrics.eval_seconds),
        "peak_memory_bytes": get_peak_memory_bytes(),
        "settings": run.settings,
        "versions": get_versions(),
        "hardware": describe_hardware(strategy.device, model.precision),
        "stage_classes": list_stage_classes(model),
        **metrics.to_json(),
        **describe_counts(merge_counts(final_counts.values())),
        "parent": parent,
        "duplicate_test_images": run.duplicate_count,
        "test_markers": list_test_markers(run),
    }


def list_stage_classes(model: StagedModel[Any]) -> list[list[str]]:
    """Return the class names of each head."""
    return [[model.class_names[class_id] for class_id in head.class_ids] for head in model.stages]


def _compute_run_forgetting(accuracy_matrix: torch.Tensor, parent: dict[str, Any] | None) -> float | None:
    """Average the forgetting over the run's earlier stages and its parent, which counts as one stage."""
    earlier_stage_count = len(accuracy_matrix) - 1
    own_forgetting = compute_final_forgetting(accuracy_matrix) if earlier_stage_count else None
    if parent is None:
        return own_forgetting
    parent_forgetting: float | None = parent["forgetting"]
    # The run's own stages alone would understate the forgetting of the model.
    if own_forgetting is None or parent_forgetting is None:
        return parent_forgetting
    return (earlier_stage_count * own_forgetting + parent_forgetting) / (earlier_stage_count + 1)
