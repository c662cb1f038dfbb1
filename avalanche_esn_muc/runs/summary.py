"""Text for the terminal: the data that a run has read, and its results."""

from collections import Counter
from pathlib import Path
from typing import Any

from avalanche_esn_muc.benchmarks.directory_layout import format_names
from avalanche_esn_muc.benchmarks.splits import count_images, merge_classes
from avalanche_esn_muc.data.intensity import format_interval
from avalanche_esn_muc.runs.resolution import ResolvedRun

MAX_LISTED_CLASSES = 20


def describe_data(run: ResolvedRun) -> list[str]:
    """Return lines that list the classes, domains and image counts of `run`, and the files that it does not use."""
    train, test = merge_classes(split.train for split in run.splits), merge_classes(split.test for split in run.splits)
    class_names = sorted(train | test)
    test_origin = " (held out automatically)" if all(split.is_automatic for split in run.splits) else ""
    lines = [
        f"Read {run.config.data}: {count_images([train])} training images, "
        f"{count_images([test])} test images{test_origin}",
        f"Classes ({len(class_names)}), with training + test images: "
        + format_names(f"{name} ({len(train.get(name, ()))} + {len(test.get(name, ()))})" for name in class_names),
    ]
    for domain_name in dict.fromkeys(split.domain_name for split in run.splits if split.domain_name):
        splits = [split for split in run.splits if split.domain_name == domain_name]
        train_count, test_count = (
            count_images(each.train for each in splits),
            count_images(each.test for each in splits),
        )
        lines.append(f"Domain {domain_name}: {train_count} training images, {test_count} test images")
    if run.duplicate_count:
        lines.append(f"Left out {run.duplicate_count} test images that are duplicates of training images")
    if run.skipped_paths:
        groups = Counter(_get_group_pattern(path.relative_to(run.config.data)) for path in run.skipped_paths)
        lines.append(
            f"Skipped {len(run.skipped_paths)} files that are hidden, of another type or outside the splits in use: "
            + format_names(f"{pattern} ({count})" for pattern, count in groups.items())
        )
    if isinstance(run.intensity_range, tuple):
        lines.append(f"Intensity range of high-depth images: {format_interval(run.intensity_range)}")
    return lines


def describe_results(results: dict[str, Any]) -> list[str]:
    """Return lines with the accuracy and forgetting in `results`, and the change of each class from the parent."""
    # Format 1 has neither a comparison with the parent nor results by class, and stores 0 for a single stage.
    parent, accuracies = results.get("parent"), results.get("per_class_accuracy")
    is_measured = parent or len(results["accuracy_matrix"]) > 1
    forgetting = format_percentage(results["final_forgetting"] if is_measured else None)
    lines = [f"Final accuracy {results['final_accuracy']:.1%}{describe_coverage(results)}; forgetting {forgetting}."]
    if parent and accuracies:
        lines.append(describe_parent_comparison(parent))
        before = parent["per_class_accuracy"]
        names = sorted(before, key=lambda name: accuracies[name] - before[name])
        lines += [f"  {name}: {before[name]:.1%} -> {accuracies[name]:.1%}" for name in names[:MAX_LISTED_CLASSES]]
    return lines


def describe_coverage(results: dict[str, Any]) -> str:
    """Return a phrase that says how many of the model's classes have test images, unless that is unknown."""
    if "per_class_accuracy" not in results:
        return ""
    class_count = len({name for names in results["stage_classes"] for name in names})
    return f" on test images of {len(results['per_class_accuracy'])} of the model's {class_count} classes"


def describe_parent_comparison(parent: dict[str, Any]) -> str:
    """Return a sentence about the `parent` entry of results.json."""
    if parent["forgetting"] is None:
        return "Forgetting of the parent's classes was not measured: the data has no old test images."
    return (
        f"On {parent['old_image_count']} old test images, the parent scored {parent['old_accuracy_before']:.1%} "
        f"and this model scores {parent['old_accuracy_after']:.1%}."
    )


def _get_group_pattern(relative_path: Path) -> str:
    """Return a glob pattern for the files with the same extension and the same two leading directories."""
    directory_names = relative_path.parent.parts[:2]
    return "/".join([*directory_names, f"**/*{relative_path.suffix}"]) if directory_names else relative_path.name


def format_percentage(fraction: float | None) -> str:
    """Format `fraction` with one decimal, and None as "not measured"."""
    return "not measured" if fraction is None else f"{fraction:.1%}"
