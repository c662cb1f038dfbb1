"""MUC's Fig. 4: the discrepancy of the first task's side classifiers, on in-distribution and OOD images."""

import numpy as np
import torch
from matplotlib.figure import Figure

from experiments.common.analysis import CompletedRun, compute_outputs, create_analysis_run
from experiments.common.cli import main
from experiments.common.experiment import Experiment
from experiments.common.plots import create_panels
from experiments.common.protocols import Result, create_muc_run
from experiments.common.results import ResultStore
from experiments.common.status import get_dataset_label
from experiments.common.tables import Table, format_mean_std

LABELS = {"own": "in-distribution images", "ood": "OOD images"}
"""By their key in the result files."""
BIN_EDGES = np.linspace(0, 2, 41)


def analyze_run(run: CompletedRun) -> Result:
    model, train_set = run.load_model(1), run.get_train_dataset(1).eval()
    result = {}
    for key, dataset in zip(LABELS, (train_set, run.sample_ood_dataset(len(train_set))), strict=True):
        logits = compute_outputs(lambda images: model.heads[0].compute_side_logits(model.encode(images)), dataset)
        # Eq. 3 as printed, averaged over the pairs of side classifiers. Its range is [0, 2].
        distances = np.array([torch.pdist(sample, p=1).mean().clamp(max=2) for sample in logits.softmax(dim=2)])
        result[key] = {"mean": float(distances.mean()), "counts": np.histogram(distances, BIN_EDGES)[0].tolist()}
    return result


RUN = create_analysis_run(create_muc_run("muc-lwf"), "disagreement", analyze_run)


def create_table(store: ResultStore) -> Table:
    results, status = store.load(RUN), store.get_status(RUN)
    cells = [
        [label, format_mean_std((result[key]["mean"] for result in results), scale=1), status]
        for key, label in LABELS.items()
    ]
    return Table(["", "mean L1 distance", "status"], cells)


def create_plot(store: ResultStore) -> Figure | None:
    if not (results := store.load(RUN)):
        return None
    figure, (axes,) = create_panels([""], store.get_status(RUN))
    ood_label = get_dataset_label(results[0]["settings"]["ood"]["name"])
    for key, label in (LABELS | {"ood": f"OOD images ({ood_label})"}).items():
        axes.stairs(results[0][key]["counts"], BIN_EDGES, fill=True, alpha=0.6, label=label)
    axes.set(xlabel="L1 distance between predictions", ylabel="images")
    axes.legend(frameon=False)
    return figure


EXPERIMENT = Experiment(title=__doc__, runs=[RUN], create_table=create_table, create_plot=create_plot)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
