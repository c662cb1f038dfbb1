"""Prediction on image files, with CSV output."""

import csv
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch
from PIL import Image
from torch import Tensor

from avalanche_esn_muc.data.images import find_images, iterate_readable_images, raise_collected_errors
from avalanche_esn_muc.data.intensity import check_extrema, compute_extrema
from avalanche_esn_muc.data.preprocessing import ImageTransform
from avalanche_esn_muc.models.confidence import get_known_threshold, predict_with_confidence
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.serialization.saved_models import load_model
from avalanche_esn_muc.utils.device import choose_device
from avalanche_esn_muc.utils.progress import track_progress
from avalanche_esn_muc.utils.validation import check_at_least

BATCH_SIZE = 16
COLUMNS = ("path", "label", "confidence", "stage", "known_score", "is_known")
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
MIN_CONTRAST = 1 / 256
"""A high-depth image that spans less than this fraction of the model's intensity range becomes a single gray level."""

logger = logging.getLogger(__name__)


class FilePrediction(NamedTuple):
    """Hold the prediction for one image file."""

    path: Path
    labels: list[str]
    """The names of the most probable classes, in descending order of probability. The first is the prediction."""
    probabilities: list[float]
    """The probability of each class in `labels`."""
    stage_index: int
    """The selected stage, counted from 0."""
    known_score: float
    """Higher for images that are more similar to the learned classes."""
    is_known: bool
    """Whether `known_score` reaches the model's threshold."""


def write_predictions(
    model_directory: str | Path,
    paths: Sequence[str | Path],
    output_stream: TextIO,
    device: str | None = None,
    top_k: int | None = None,
) -> None:
    """Write one CSV row `path,label,confidence,stage,known_score,is_known` per image, with stages counted from 1.

    Args:
        model_directory: A saved model or a finished run.
        paths: Image files, and directories that are searched recursively.
        output_stream: The destination of the CSV text.
        device: The torch device. Default: CUDA or MPS if available, otherwise the CPU.
        top_k: If given, append `label_1,confidence_1,label_2,...` for this many of the most probable classes, or for
            all classes if the model has fewer.

    Raises:
        ValueError: If `top_k` is not positive, the model is untrained or a directory contains no images; or, after the
            rows of all other images are written, if some files are unreadable.
    """
    check_at_least(1, top_k=top_k)
    image_paths = list(_iterate_image_paths([Path(path) for path in paths]))
    torch_device = choose_device(device)
    model = load_trained_model(Path(model_directory)).to(torch_device)
    rank_count = min(top_k or 0, len(get_class_labels(model)))
    rank_columns = [f"{column}_{rank + 1}" for rank in range(rank_count) for column in ("label", "confidence")]
    writer = csv.writer(output_stream, lineterminator="\n")
    writer.writerow([*COLUMNS, *rank_columns])
    errors: list[str] = []
    for prediction in predict_files(model, image_paths, torch_device, errors, top_k or 1):
        rank_fields = [field for rank in range(rank_count) for field in _format_rank(prediction, rank)]
        writer.writerow([*format_prediction(prediction), *rank_fields])
    raise_collected_errors(errors)


def load_trained_model(model_directory: Path) -> StagedModel[Any]:
    """Load a model, and raise `ValueError` if it has no stage."""
    model = load_model(model_directory)
    if not model.stages:
        raise ValueError(f"the model in {model_directory} has no trained stage")
    return model


def get_class_labels(model: StagedModel[Any]) -> dict[int, str]:
    """Return the name of each class that `model` can predict, by ascending id. An unnamed class gets its id as text."""
    names = dict(enumerate(model.class_names))
    class_ids = sorted({class_id for head in model.stages for class_id in head.class_ids})
    return {class_id: names.get(class_id, str(class_id)) for class_id in class_ids}


def format_prediction(prediction: FilePrediction) -> list[str]:
    """Return the CSV fields of `prediction`, in the order of `COLUMNS`."""
    return [
        escape_formula(prediction.path),
        *_format_rank(prediction, 0),
        str(prediction.stage_index + 1),
        f"{prediction.known_score:.4f}",
        str(prediction.is_known).lower(),
    ]


def _format_rank(prediction: FilePrediction, rank: int) -> tuple[str, str]:
    return escape_formula(prediction.labels[rank]), f"{prediction.probabilities[rank]:.4f}"


@torch.no_grad()
def predict_files(
    model: StagedModel[Any], image_paths: Sequence[Path], device: torch.device, errors: list[str], top_k: int = 1
) -> Iterator[FilePrediction]:
    """Yield the prediction for each readable file, in the order of `image_paths`.

    Args:
        model: A trained model in eval mode.
        image_paths: The image files.
        device: The device of `model`.
        errors: Receives one message per file that is unreadable or does not fit the model's intensity range.
        top_k: The maximum number of classes in each prediction.
    """
    transform, threshold, class_labels = model.eval_transform, get_known_threshold(model), get_class_labels(model)
    labels = list(class_labels.values())
    for start in track_progress(range(0, len(image_paths), BATCH_SIZE), "Predicting"):
        readable_paths, images = [], []
        for path, image in iterate_readable_images(image_paths[start : start + BATCH_SIZE], errors):
            try:
                images.append(_transform_image(image, transform))
                readable_paths.append(path)
            except ValueError as error:
                errors.append(f"{path}: {error}")
        if images:
            prediction = predict_with_confidence(model, torch.stack(images).to(device))
            # The stable sort resolves ties as argmax does. Selecting columns excludes the ids of removed classes.
            ranking = prediction.probabilities[:, list(class_labels)].sort(dim=1, descending=True, stable=True)
            ranked_labels = [[labels[index] for index in row] for row in ranking.indices[:, :top_k].tolist()]
            is_known = prediction.known_score >= threshold
            columns = (ranking.values[:, :top_k], prediction.stage, prediction.known_score, is_known)
            for fields in zip(readable_paths, ranked_labels, *(column.tolist() for column in columns), strict=True):
                yield FilePrediction(*fields)


def escape_surrogates(text: str) -> str:
    r"""Replace each byte of a file name that is not valid UTF-8 by `\xNN`, so that `text` can be encoded."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _transform_image(image: Image.Image, transform: ImageTransform) -> Tensor:
    intensity_range = transform.preprocessing.intensity_range
    if isinstance(intensity_range, tuple) and (extrema := compute_extrema(image)):
        check_extrema([extrema], intensity_range, MIN_CONTRAST)
    return transform(image)


def _iterate_image_paths(paths: Sequence[Path]) -> Iterator[Path]:
    skipped_paths: list[Path] = []
    for path in paths:
        image_paths = find_images(path, skipped_paths) if path.is_dir() else [path]
        if not image_paths:
            raise ValueError(f"{path} contains no images")
        yield from image_paths
    if skipped_paths:
        logger.info(
            "Skipped %d files that are hidden or of another type, such as %s", len(skipped_paths), skipped_paths[0]
        )


def escape_formula(value: object) -> str:
    """Prepend an apostrophe to text that a spreadsheet would evaluate as a formula."""
    text = escape_surrogates(str(value))
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text
