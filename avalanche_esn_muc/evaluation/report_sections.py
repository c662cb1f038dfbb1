"""The sections with which the reports of `train` and `evaluate` start."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from avalanche_esn_muc.evaluation.html_elements import (
    BLUE,
    GRAY,
    VISIBLE_ROW_COUNT,
    render_columns,
    render_figure,
    render_ranking,
    render_section,
)

type ConfusionRows = Mapping[str, Mapping[str, int]]
"""The number of images by true class, then by predicted class."""


def render_leading_sections(results: Mapping[str, Any], parent_description: str, errors_html: str = "") -> str:
    """Return the accuracy by class, the confused pairs, the reliability diagram and the change from the parent.

    Args:
        results: The results of `describe_counts` and `describe_reliability`, and under `parent` None or the result of
            `describe_counts` for the parent model.
        parent_description: A summary of the change from the parent. If it is empty, that section is omitted.
        errors_html: A section that follows the confused pairs.
    """
    accuracies, rows = results["per_class_accuracy"], results["confusion_counts"]
    parent_accuracies = results["parent"]["per_class_accuracy"] if results["parent"] else {}
    parent_html = _render_parent_change(accuracies, parent_accuracies, parent_description) if parent_description else ""
    return (
        render_columns(_render_class_accuracies(accuracies, rows), _render_confused_pairs(rows))
        + errors_html
        + render_columns(_render_reliability(results), parent_html)
    )


def _render_class_accuracies(accuracies: Mapping[str, float], rows: ConfusionRows) -> str:
    cells = [
        [escape(name), str(sum(rows[name].values())), _render_bar(accuracies[name])]
        for name in sorted(accuracies, key=accuracies.__getitem__)
    ]
    return render_section("Accuracy by class", "Lowest first.", render_ranking(["class", "images", "accuracy"], cells))


def _render_bar(fraction: float) -> str:
    return f'<span class="bar" style="--value: {fraction:.1%}">{fraction:.1%}</span>'


def _render_confused_pairs(rows: ConfusionRows) -> str:
    pairs = [(target, label, count) for target, row in rows.items() for label, count in row.items() if label != target]
    if not pairs:
        return render_section("Most confused pairs", "Every prediction is correct.")
    cells = [
        [escape(target), escape(label), f"{count} of {sum(rows[target].values())}"]
        for target, label, count in sorted(pairs, key=lambda pair: -pair[2])[:VISIBLE_ROW_COUNT]
    ]
    table_html = render_ranking(["true class", "predicted class", "images"], cells, text_column_count=2)
    return render_section("Most confused pairs", "Most frequent first.", table_html)


def _render_reliability(results: Mapping[str, Any]) -> str:
    bins, description = results["reliability_bins"], f"Calibration error {results['expected_calibration_error']:.3f}."
    if len(bins) == 1:
        description += f" The mean confidence is {bins[0]['confidence']:.1%}, the accuracy {bins[0]['accuracy']:.1%}."
        return render_section("Reliability", description)
    description += " Points below the diagonal are overconfident. A point's area grows with its number of images."
    return render_section("Reliability", description, render_figure(_plot_reliability(bins), "Reliability diagram"))


def _plot_reliability(bins: Sequence[Mapping[str, float]]) -> Figure:
    confidences, accuracies, counts = (
        [each[key] for each in bins] for key in ("confidence", "accuracy", "image_count")
    )
    figure = Figure(figsize=(4.8, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", color=GRAY, linewidth=1)
    areas = [8 + 200 * count / max(counts) for count in counts]
    axes.scatter(confidences, accuracies, s=areas, color=BLUE, alpha=0.8, linewidths=0, zorder=3)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.05), ylim=(-0.05, 1.06))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _render_parent_change(
    accuracies: Mapping[str, float], parent_accuracies: Mapping[str, float], description: str
) -> str:
    changes = {name: accuracies[name] - accuracy for name, accuracy in parent_accuracies.items()}
    cells = [
        [escape(name), f"{parent_accuracies[name]:.1%}", f"{accuracies[name]:.1%}", _render_change(changes[name])]
        for name in sorted(changes, key=changes.__getitem__)
    ]
    table_html = render_ranking(["class", "parent", "now", "points"], cells) if cells else ""
    return render_section("Change from the parent", description, table_html)


def _render_change(change: float) -> str:
    return f'<span class="{"gain" if change > 0 else "loss"}">{100 * change:+.1f}</span>' if change else "0.0"
