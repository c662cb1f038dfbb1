"""ESN's Fig. 3: the confidence of two stages on their in-stage test images, with and without the anchor."""

import numpy as np
from matplotlib.figure import Figure

from experiments.common.cli import main
from experiments.common.experiment import Experiment
from experiments.common.plots import create_panels, get_legend_label
from experiments.common.protocols import Result, create_esn_run, create_no_anchor_variant
from experiments.common.results import ResultStore
from experiments.common.rows import Row, load_rows
from experiments.common.tables import Table, format_mean_std

ROWS = [Row("with the anchor", create_esn_run()), Row("without the anchor", create_no_anchor_variant(create_esn_run()))]
IN_STAGE_KEY = "own"


def compute_mean_confidences(result: Result) -> np.ndarray:
    """Return each stage's mean confidence on its in-stage images, shape [num_stages]."""
    edges, counts = (np.array(result["energy_histograms"][key]) for key in ("edges", IN_STAGE_KEY))
    return counts @ (edges[:-1] + edges[1:]) / 2 / counts.sum(axis=1)


def create_table(store: ResultStore) -> Table:
    cells = []
    for measured in load_rows(ROWS, store):
        seed_means = [compute_mean_confidences(result) for result in measured.results]
        columns = [means[0] for means in seed_means], [means[1] for means in seed_means], map(np.ptp, seed_means)
        cells.append([measured.label, *(format_mean_std(column, scale=1) for column in columns), measured.status])
    return Table(["", "mean confidence, stage 1", "stage 2", "range of all stages' means", "status"], cells)


def create_plot(store: ResultStore) -> Figure | None:
    measured_rows = load_rows(ROWS, store)
    if not all(measured.results for measured in measured_rows):
        return None
    figure, panels = create_panels([get_legend_label(measured) for measured in measured_rows])
    for axes, measured in zip(panels, measured_rows, strict=True):
        histograms = measured.results[0]["energy_histograms"]
        for stage, counts in enumerate(histograms[IN_STAGE_KEY][:2], 1):
            axes.stairs(counts, histograms["edges"], fill=True, alpha=0.6, label=f"stage {stage}")
        axes.set(xlabel="confidence", ylabel="images")
        axes.legend(frameon=False)
    return figure


EXPERIMENT = Experiment(
    title=__doc__, runs=[row.run for row in ROWS], create_table=create_table, create_plot=create_plot
)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
