"""Confusion counts by class name, and the accuracies that follow from them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

type ConfusionCounts = Counter[tuple[str, str]]
"""The number of images by `(true class, predicted class)`. Unlike a matrix, it is sparse and needs no class order."""


def merge_counts(counts: Iterable[ConfusionCounts]) -> ConfusionCounts:
    """Add up the counts of several test sets."""
    return sum(counts, Counter())


def compute_accuracy(counts: ConfusionCounts) -> float | None:
    """Return the fraction of correct predictions, or None if there are no images."""
    correct_count = sum(count for (target, prediction), count in counts.items() if target == prediction)
    return correct_count / counts.total() if counts else None


def describe_counts(counts: ConfusionCounts) -> dict[str, Any]:
    """Convert `counts` to JSON values.

    Returns:
        `per_class_accuracy[true class]` and `confusion_counts[true class][predicted class]`, without the classes that
        have no images.
    """
    rows: dict[str, dict[str, int]] = {}
    for (target, prediction), count in sorted(counts.items()):
        rows.setdefault(target, {})[prediction] = count
    accuracies = {target: row.get(target, 0) / sum(row.values()) for target, row in rows.items()}
    return {"per_class_accuracy": accuracies, "confusion_counts": rows}
