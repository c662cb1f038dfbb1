"""The comparison of a run's model with its parent's on the same test images."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from avalanche_esn_muc.benchmarks.image_folder import select_test_splits
from avalanche_esn_muc.evaluation.confusion import ConfusionCounts, compute_accuracy, describe_counts, merge_counts
from avalanche_esn_muc.runs.resolution import ResolvedRun

type CountsByExperience = Mapping[int, ConfusionCounts]
"""Confusion counts by the index of the test experience."""


def list_test_markers(run: ResolvedRun) -> list[str]:
    """Return the smallest content hash among the test images of each class and experience, and the parent's markers.

    A later run that finds a marker among the test images of a class knows that they include the earlier test set.
    """
    markers = {
        min(run.image_infos[source].digest for source in sources)
        for split in run.splits
        for sources in split.test.values()
        if sources[0] in run.image_infos
    }
    return sorted(markers.union(run.parent.test_markers if run.parent else ()))


def compare_with_parent(
    run: ResolvedRun, parent_counts: CountsByExperience, final_counts: CountsByExperience
) -> dict[str, Any] | None:
    """Return the `parent` entry of results.json, or None if `run` has no parent.

    Forgetting is the loss of accuracy on the old test images: those of a parent's class, unless they come with new
    training images of that class and an ancestor was not tested on them. Such images are a new domain, and the gain on
    them would hide the loss on the others.
    """
    if run.parent is None:
        return None
    known_groups, old_groups, markers = set(), set(), set(run.parent.test_markers)
    for index, split in enumerate(select_test_splits(run.splits)):
        for class_name in split.test.keys() & set(run.parent.class_names):
            known_groups.add((index, class_name))
            digests = (info.digest for source in split.test[class_name] if (info := run.image_infos.get(source)))
            if class_name not in split.train or not markers.isdisjoint(digests):
                old_groups.add((index, class_name))
    old_counts = _select_counts(parent_counts, old_groups)
    before, after = compute_accuracy(old_counts), compute_accuracy(_select_counts(final_counts, old_groups))
    return {
        "old_image_count": old_counts.total(),
        "old_accuracy_before": before,
        "old_accuracy_after": after,
        "forgetting": None if before is None or after is None else before - after,
        **describe_counts(_select_counts(parent_counts, known_groups)),
    }


def _select_counts(counts: CountsByExperience, groups: Collection[tuple[int, str]]) -> ConfusionCounts:
    """Add up the counts of the images whose `(experience index, true class)` is in `groups`."""
    return merge_counts(
        Counter({pair: count for pair, count in experience_counts.items() if (index, pair[0]) in groups})
        for index, experience_counts in counts.items()
    )
