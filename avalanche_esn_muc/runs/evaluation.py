"""Scoring of a saved model on a labeled image directory."""

import csv
import io
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from avalanche_esn_muc.benchmarks.directory_layout import LayoutReader, format_names
from avalanche_esn_muc.benchmarks.splits import merge_classes
from avalanche_esn_muc.data.images import get_normalized_name, raise_collected_errors
from avalanche_esn_muc.evaluation.confusion import ConfusionCounts, compute_accuracy, describe_counts
from avalanche_esn_muc.evaluation.html_elements import write_page
from avalanche_esn_muc.evaluation.prediction import (
    COLUMNS,
    escape_formula,
    format_prediction,
    get_class_labels,
    load_trained_model,
    predict_files,
)
from avalanche_esn_muc.evaluation.reliability import describe_reliability
from avalanche_esn_muc.models.confidence import get_known_threshold
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.runs.directory import REPORT_FILENAME, SETTINGS_FILENAME, is_run_finished, read_results
from avalanche_esn_muc.runs.evaluation_report import LabeledPrediction, render_evaluation_report
from avalanche_esn_muc.runs.settings import describe_parent_run
from avalanche_esn_muc.serialization.saved_models import CONFIG_FILENAME
from avalanche_esn_muc.utils.device import choose_device
from avalanche_esn_muc.utils.files import read_json, write_atomically, write_json

FORMAT_VERSION = 1
EVALUATION_FILENAME = "evaluation.json"
ERRORS_FILENAME = "errors.csv"

logger = logging.getLogger(__name__)


def evaluate_run(
    run_directory: str | Path,
    data_directory: str | Path,
    output_directory: str | Path,
    *,
    parent_directory: str | Path | None = None,
    domains: bool | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Score a model on labeled images, and write evaluation.json, errors.csv and report.html.

    Args:
        run_directory: A finished run or a saved model.
        data_directory: A directory in a layout of `SplitImageFolder`. If it has test splits, only those are scored.
            An image of a class that the model lacks counts as an error.
        output_directory: The destination. An earlier evaluation in it is replaced.
        parent_directory: The model to compare with. Default: the run's parent, if it is next to `run_directory`.
        domains: Whether the subdirectories of `data_directory` are domains. Default: detected from the layout.
        device: The torch device. Default: CUDA or MPS if available, otherwise the CPU.

    Returns:
        The contents of evaluation.json.

    Raises:
        ValueError: If an image is unreadable, the data has none of the model's classes, or `output_directory` is a run
            or has other files of the same names. Nothing is written.
    """
    run_directory, data_directory, output_directory = (
        Path(path).expanduser() for path in (run_directory, data_directory, output_directory)
    )
    _check_output_directory(output_directory, data_directory)
    torch_device, model = choose_device(device), load_trained_model(run_directory)
    parent_directory = Path(parent_directory).expanduser() if parent_directory else _find_parent(run_directory)
    class_names = list(get_class_labels(model).values())
    targets = _list_targets(data_directory, class_names, domains)
    predictions = _predict_targets(model, targets, torch_device)
    evaluation = {
        "format_version": FORMAT_VERSION,
        "model": get_normalized_name(run_directory.resolve()),
        "data": get_normalized_name(data_directory.resolve()),
        "has_known_threshold": math.isfinite(get_known_threshold(model)),
        **_compute_metrics(predictions, class_names),
        "parent": None,
    }
    if parent_directory:
        shared_predictions = [each for each in predictions if each.target in class_names]
        evaluation["parent"] = _compare_with_parent(run_directory, parent_directory, shared_predictions, torch_device)
    errors = [each for each in predictions if not each.is_correct]
    errors.sort(key=lambda error: -error.prediction.probabilities[0])
    report_html = render_evaluation_report(evaluation, errors, model.eval_transform)
    write_json(output_directory / EVALUATION_FILENAME, evaluation)
    _write_errors(output_directory / ERRORS_FILENAME, errors)
    write_page(output_directory / REPORT_FILENAME, report_html)
    return evaluation


def _check_output_directory(output_directory: Path, data_directory: Path) -> None:
    if output_directory.resolve().is_relative_to(data_directory.resolve()):
        raise ValueError(f"{output_directory} is inside the data directory {data_directory}; choose another --out")
    if output_directory.is_file() or (output_directory / SETTINGS_FILENAME).exists():
        raise ValueError(f"{output_directory} is a file or a run directory; choose another --out")
    if (output_directory / EVALUATION_FILENAME).exists():
        read_json(output_directory / EVALUATION_FILENAME, FORMAT_VERSION)
        return
    for path in (output_directory / REPORT_FILENAME, output_directory / ERRORS_FILENAME):
        if path.exists():
            raise ValueError(f"{path} exists and is not part of an evaluation; choose another --out")


def _list_targets(data_directory: Path, class_names: Collection[str], has_domains: bool | None) -> dict[Path, str]:
    """Return the class name of each image file to score."""
    reader = LayoutReader(has_domains=has_domains, known_classes=class_names)
    domains = reader.read_domains(data_directory)
    images_by_class = merge_classes(each.test for each in domains) or merge_classes(each.train for each in domains)
    if images_by_class.keys().isdisjoint(class_names):
        raise ValueError(
            f"{data_directory} has the classes {format_names(images_by_class)}, "
            f"but the model has {format_names(class_names)}"
        )
    if skipped_paths := reader.skipped_paths:
        message = "Skipped %d files that are hidden, of another type or outside the splits in use, such as %s"
        logger.info(message, len(skipped_paths), skipped_paths[0])
    return {path: name for name, paths in images_by_class.items() for path in paths if isinstance(path, Path)}


def _predict_targets(
    model: StagedModel[Any], targets: Mapping[Path, str], device: torch.device
) -> list[LabeledPrediction]:
    errors: list[str] = []
    predictions = list(predict_files(model.to(device), list(targets), device, errors))
    raise_collected_errors(errors)
    return [LabeledPrediction(targets[prediction.path], prediction) for prediction in predictions]


def _count_predictions(predictions: Iterable[LabeledPrediction]) -> ConfusionCounts:
    return Counter((target, prediction.labels[0]) for target, prediction in predictions)


def _compute_metrics(predictions: Sequence[LabeledPrediction], model_class_names: list[str]) -> dict[str, Any]:
    counts, image_counts = _count_predictions(predictions), Counter(each.target for each in predictions)
    unknown_names = image_counts.keys() - set(model_class_names)
    class_names = model_class_names + sorted(unknown_names)
    confidences = torch.tensor([each.prediction.probabilities[0] for each in predictions])
    return {
        "image_count": len(predictions),
        "accuracy": compute_accuracy(counts),
        **describe_reliability(confidences, torch.tensor([each.is_correct for each in predictions])),
        **describe_counts(counts),
        "class_names": class_names,
        "confusion_matrix": [
            [counts[target, label] / max(1, image_counts[target]) for label in class_names] for target in class_names
        ],
        "learned": _describe_group([each for each in predictions if each.target not in unknown_names]),
        "unknown": _describe_group([each for each in predictions if each.target in unknown_names]),
    }


def _describe_group(predictions: Sequence[LabeledPrediction]) -> dict[str, Any] | None:
    if not predictions:
        return None
    return {
        "class_names": sorted({each.target for each in predictions}),
        "image_count": len(predictions),
        "accuracy": fmean(each.is_correct for each in predictions),
        "known_fraction": fmean(each.prediction.is_known for each in predictions),
    }


def _is_parent(parent_directory: Path, results: Mapping[str, Any]) -> bool:
    """Return whether `parent_directory` has the model from which the run with `results` was created."""
    return (parent_directory / CONFIG_FILENAME).is_file() and (
        describe_parent_run(parent_directory)["fingerprint"] == results["settings"]["parent"]["fingerprint"]
    )


def _find_parent(run_directory: Path) -> Path | None:
    if not is_run_finished(run_directory) or not (results := read_results(run_directory))["settings"]["parent"]:
        return None
    parent_directory: Path = run_directory.resolve().parent / results["settings"]["parent"]["name"]
    if _is_parent(parent_directory, results):
        return parent_directory
    logger.info("The run's parent is not at %s; pass --parent to compare with it", parent_directory)
    return None


def _compare_with_parent(
    run_directory: Path, parent_directory: Path, predictions: Sequence[LabeledPrediction], device: torch.device
) -> dict[str, Any] | None:
    """Return the `parent` entry of evaluation.json, or None if no image belongs to a class of the parent."""
    parent_model = load_trained_model(parent_directory)
    results = read_results(run_directory) if is_run_finished(run_directory) else {}
    if "edit" in results and _is_parent(parent_directory, results):
        # An edit keeps the ids, so they identify the classes. A rename may have reused the name of a removed class.
        edit = results["edit"]
        parent_model.class_names = [
            f"removed class {class_id}" if class_id in edit["removed_class_ids"] else edit["renamed"].get(name, name)
            for class_id, name in enumerate(parent_model.class_names)
        ]
    parent_class_names = set(get_class_labels(parent_model).values())
    predictions = [each for each in predictions if each.target in parent_class_names]
    if not predictions:
        logger.info("The data has no class of the parent %s, so there is no comparison", parent_directory)
        return None
    targets = {prediction.path: target for target, prediction in predictions}
    parent_counts = _count_predictions(_predict_targets(parent_model, targets, device))
    return {
        "name": get_normalized_name(parent_directory.resolve()),
        "image_count": len(predictions),
        "accuracy_before": compute_accuracy(parent_counts),
        "accuracy_after": compute_accuracy(_count_predictions(predictions)),
        **describe_counts(parent_counts),
    }


def _write_errors(path: Path, errors: Iterable[LabeledPrediction]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*COLUMNS, "true_label"])
    writer.writerows([*format_prediction(prediction), escape_formula(target)] for target, prediction in errors)
    write_atomically(path, text.getvalue().encode())
