"""Rendering of a run's results as a self-contained HTML page."""

import math
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from avalanche_esn_muc.evaluation.html_elements import (
    BLUE,
    GRAY,
    render_figure,
    render_page,
    render_properties,
    render_section,
)
from avalanche_esn_muc.evaluation.report_sections import render_leading_sections
from avalanche_esn_muc.runs.summary import describe_coverage, describe_parent_comparison, format_percentage

MAX_HISTOGRAM_COLUMNS = 5


def render_report(results: dict[str, Any]) -> str:
    """Return the HTML report for `results`, the contents of a training run's results.json."""
    settings = results["settings"]
    summary = {"final accuracy": format_percentage(results["final_accuracy"])}
    if len(results["stage_classes"]) > 1:
        summary["final forgetting"] = format_percentage(results["final_forgetting"])
        if (stage_accuracy := results["stage_accuracy"][-1]) is not None:
            summary["stage accuracy"] = format_percentage(stage_accuracy)
    summary["calibration error"] = f"{results['expected_calibration_error']:.3f}"
    seconds = results["seconds"]
    summary["training and testing"] = f"{seconds:.0f} s" if seconds < 60 else f"{seconds / 60:.1f} min"
    sections_html = [
        render_leading_sections(results, describe_parent_comparison(results["parent"]) if results["parent"] else ""),
        *_render_stage_sections(results),
        _render_classes(results),
        render_section("Settings", "", render_properties(settings)),
        render_section("Hardware and versions", "", render_properties(results["hardware"] | results["versions"])),
    ]
    title = f"{settings['method']} on {settings['data']['name']}"
    return render_page(title, _describe_measurement(results), summary, sections_html)


def render_edit_report(results: dict[str, Any]) -> str:
    """Return the HTML report for `results`, the contents of an edited run's results.json."""
    edit = results["edit"]
    summary = {"classes removed": str(len(edit["removed_class_ids"])), "classes renamed": str(len(edit["renamed"]))}
    introduction = "This model has not been tested. `esn-muc evaluate` measures it."
    return render_page(
        f"Edit of {results['settings']['parent']['name']}", introduction, summary, [_render_classes(results)]
    )


def _describe_measurement(results: dict[str, Any]) -> str:
    settings, text = results["settings"], f"Accuracy is measured{describe_coverage(results)}."
    if len(results["accuracy_matrix"][0]) > 1:
        text += " The final accuracy is a mean over experiences, not over images."
    if settings["validation"]:
        text += " These are validation images, held out from the training set."
    if settings["train_per_class"] or settings["test_per_class"] or settings.get("first_experiences"):
        text += " The run is shortened to a subset of the data."
    if duplicate_count := results["duplicate_test_images"]:
        text += f" {duplicate_count} duplicates of training images were left out of the test set."
    return text


def _render_classes(results: dict[str, Any]) -> str:
    stage_classes = {f"stage {number}": ", ".join(names) for number, names in enumerate(results["stage_classes"], 1)}
    return render_section("Classes", "", render_properties(stage_classes))


def _render_stage_sections(results: dict[str, Any]) -> Iterator[str]:
    """Yield the sections that compare stages, except those that would have a single value."""
    accuracy_matrix, head_count = results["accuracy_matrix"], len(results["stage_classes"])
    # The matrix has no rows for the stages of a parent run.
    first_stage_number = head_count - len(accuracy_matrix) + 1
    if len(accuracy_matrix) > 1:
        yield render_section(
            "Accuracy curve",
            "The mean over the experiences that this run has trained up to each stage.",
            render_figure(_plot_accuracy_curve(accuracy_matrix, first_stage_number), "Accuracy after each stage"),
        )
    if len(accuracy_matrix[0]) > 1:
        yield render_section(
            "Accuracy matrix",
            "Accuracy in percent on each test experience (columns) after each stage (rows).",
            _render_matrix(accuracy_matrix, first_stage_number),
        )
    if head_count > 1:
        yield render_section(
            "Energy histograms",
            "The negative free energy of each head. The less the in-stage and out-of-stage distributions overlap, "
            "the more often the correct head is selected.",
            render_figure(_plot_histograms(results["energy_histograms"]), "Negative free energy of each head"),
        )


def _render_cells(accuracies: Iterable[float]) -> str:
    return "".join(
        f'<td style="background: rgb(37 99 235 / {0.45 * accuracy:.2f})">{100 * accuracy:.1f}</td>'
        for accuracy in accuracies
    )


def _render_matrix(accuracy_matrix: list[list[float]], first_stage_number: int) -> str:
    header = "".join(f"<th>{index + 1}</th>" for index in range(len(accuracy_matrix[0])))
    rows = "".join(
        f"<tr><th>stage {number}</th>{_render_cells(row)}</tr>"
        for number, row in enumerate(accuracy_matrix, first_stage_number)
    )
    return f'<div class="scroll"><table class="matrix"><thead><tr><th></th>{header}</tr></thead>{rows}</table></div>'


def _plot_accuracy_curve(accuracy_matrix: list[list[float]], first_stage_number: int) -> Figure:
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    means = [100 * fmean(row[:stage_count]) for stage_count, row in enumerate(accuracy_matrix, 1)]
    axes.plot(range(first_stage_number, first_stage_number + len(means)), means, "o-", color=BLUE, clip_on=False)
    axes.set(xlabel="stage", ylabel="accuracy, %", ylim=(0, 100))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    return figure


def _plot_histograms(histograms: dict[str, Any]) -> Figure:
    head_count = len(histograms["own"])
    column_count = min(head_count, MAX_HISTOGRAM_COLUMNS)
    row_count = math.ceil(head_count / column_count)
    figure = Figure(figsize=(max(4, 2 * column_count), 1.6 * row_count + 0.7), layout="constrained")
    for index in range(head_count):
        axes = figure.add_subplot(row_count, column_count, index + 1, title=f"head {index + 1}", yticks=[])
        for key, label, color in (("other", "out-of-stage images", GRAY), ("own", "in-stage images", BLUE)):
            counts = histograms[key][index]
            fractions = [count / max(1, sum(counts)) for count in counts]
            axes.stairs(fractions, histograms["edges"], fill=True, alpha=0.7, color=color, label=label)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure
