"""The text and the HTML report of an evaluation."""

import io
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from avalanche_esn_muc.benchmarks.directory_layout import format_names
from avalanche_esn_muc.data.images import read_image
from avalanche_esn_muc.data.preprocessing import ImageTransform
from avalanche_esn_muc.evaluation.html_elements import render_image, render_page, render_section
from avalanche_esn_muc.evaluation.prediction import FilePrediction
from avalanche_esn_muc.evaluation.report_sections import render_leading_sections

THUMBNAIL_COUNT = 12
THUMBNAIL_SIZE = (192, 192)


class LabeledPrediction(NamedTuple):
    """Hold the prediction for an image file, and the name of its class directory."""

    target: str
    prediction: FilePrediction

    @property
    def is_correct(self) -> bool:
        """Whether the predicted class is `target`."""
        return self.target == self.prediction.labels[0]


def describe_evaluation(evaluation: Mapping[str, Any]) -> list[str]:
    """Return lines with the main results of `evaluation`, the contents of an evaluation.json."""
    headline = (
        f"Accuracy {evaluation['accuracy']:.1%}; calibration error {evaluation['expected_calibration_error']:.3f}."
    )
    return list(filter(None, [headline, *_describe_images(evaluation), _describe_parent(evaluation)]))


def render_evaluation_report(
    evaluation: Mapping[str, Any], errors: Sequence[LabeledPrediction], transform: ImageTransform
) -> str:
    """Return the HTML report of an evaluation.

    Args:
        evaluation: The contents of evaluation.json.
        errors: The wrong predictions, in descending order of confidence.
        transform: The model's transform, whose color conversion the thumbnails use.
    """
    summary = {
        "accuracy": f"{evaluation['accuracy']:.1%}",
        "errors": str(len(errors)),
        "calibration error": f"{evaluation['expected_calibration_error']:.3f}",
    }
    if parent := evaluation["parent"]:
        change = parent["accuracy_after"] - parent["accuracy_before"]
        summary["points on the parent's classes"] = f"{100 * change:+.1f}"
    figures_html = "".join(_render_error(error, transform) for error in errors[:THUMBNAIL_COUNT])
    errors_html = render_section(
        "Worst errors",
        "The wrong predictions with the highest confidence. errors.csv lists all of them.",
        f'<div class="thumbnails">{figures_html}</div>',
    )
    sections_html = render_leading_sections(evaluation, _describe_parent(evaluation), errors_html if errors else "")
    title = f"{evaluation['model']} on {evaluation['data']}"
    return render_page(title, " ".join(_describe_images(evaluation)), summary, [sections_html])


def _describe_images(evaluation: Mapping[str, Any]) -> list[str]:
    learned, unknown = evaluation["learned"], evaluation["unknown"]
    model_class_count = len(evaluation["class_names"]) - len(unknown["class_names"] if unknown else ())
    lines = [
        f"Scored {learned['image_count']} images of {len(learned['class_names'])} of the model's "
        f"{model_class_count} classes."
    ]
    if unknown:
        lines.append(
            f"Their accuracy is {learned['accuracy']:.1%}. Another {unknown['image_count']} images count as errors, "
            f"because the model lacks their classes: {format_names(unknown['class_names'])}."
        )
    if evaluation["has_known_threshold"]:
        suffix = f", and for {unknown['known_fraction']:.1%} of the others" if unknown else ""
        lines.append(f"is_known is true for {learned['known_fraction']:.1%} of the learned classes' images{suffix}.")
    return lines


def _describe_parent(evaluation: Mapping[str, Any]) -> str:
    if not (parent := evaluation["parent"]):
        return ""
    return (
        f"On the {parent['image_count']} images of classes that both models have, {parent['name']} scores "
        f"{parent['accuracy_before']:.1%} and this model scores {parent['accuracy_after']:.1%}."
    )


def _render_error(error: LabeledPrediction, transform: ImageTransform) -> str:
    target, prediction = error
    thumbnail, jpeg = transform.to_pil_image(read_image(prediction.path)), io.BytesIO()
    thumbnail.thumbnail(THUMBNAIL_SIZE)
    thumbnail.save(jpeg, "JPEG", quality=85)
    return (
        f"<figure>{render_image(jpeg.getvalue(), 'image/jpeg', prediction.path.name)}<figcaption>"
        f"<b>{escape(target)}</b><br>as {escape(prediction.labels[0])}, {prediction.probabilities[0]:.0%}"
        f"<small>{escape(prediction.path.name)}</small></figcaption></figure>"
    )
