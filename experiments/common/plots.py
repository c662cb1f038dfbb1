"""Plots of result files."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments.common.results import ResultStore, compute_accuracy_curve
from experiments.common.rows import MeasuredRow, Row, load_rows
from experiments.common.status import list_substitutes


def create_panels(
    titles: Sequence[str], caption: str = "", max_columns: int = 2, panel_width: float = 4.2
) -> tuple[Figure, list[Axes]]:
    """Create a figure with one panel per title, and `caption` above them. `panel_width` is in inches."""
    column_count = min(max_columns, len(titles))
    row_count = math.ceil(len(titles) / column_count)
    figure = Figure(figsize=(panel_width * column_count, 3 * row_count), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, index, title=title) for index, title in enumerate(titles, 1)]
    if caption:
        figure.suptitle(caption, fontsize="x-small", wrap=True)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def get_legend_label(measured: MeasuredRow) -> str:
    """Return the row's label, followed by each substitute dataset that the label does not name."""
    substitutes = (text for result in measured.results for text in list_substitutes(measured.row.run, result))
    names_ood_dataset = "{ood}" in measured.row.label
    return ", ".join(
        dict.fromkeys([measured.label, *(text for text in substitutes if not (names_ood_dataset and "OOD" in text))])
    )


def plot_curves(rows: Sequence[Row], store: ResultStore) -> Figure | None:
    """Plot the mean accuracy after each task, with one panel per group. Return None without results."""
    rows_by_title: dict[str, list[MeasuredRow]] = {}
    for measured in load_rows(rows, store):
        if measured.results:
            rows_by_title.setdefault(f"{measured.row.group}, {measured.size} size", []).append(measured)
    if not rows_by_title:
        return None
    figure, panels = create_panels(list(rows_by_title), panel_width=5)
    labels = list(dict.fromkeys(measured.label for group in rows_by_title.values() for measured in group))
    for axes, group in zip(panels, rows_by_title.values(), strict=True):
        for measured in group:
            curve = 100 * np.mean([compute_accuracy_curve(result) for result in measured.results], axis=0)
            style = f"C{labels.index(measured.label)}o-"
            axes.plot(range(1, len(curve) + 1), curve, style, label=get_legend_label(measured), markersize=3)
        axes.set(xlabel="tasks trained", ylabel="accuracy, %", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False, fontsize="x-small", loc="lower left")
    return figure
