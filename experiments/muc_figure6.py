"""MUC's Fig. 6: each classifier's importance for the 100 most and least stable parameters, after task 1."""

import torch
from matplotlib.figure import Figure

from avalanche_esn_muc.muc.importance import compute_stability_factor
from experiments.common.analysis import CompletedRun, create_analysis_run
from experiments.common.cli import main
from experiments.common.experiment import Experiment
from experiments.common.plots import create_panels
from experiments.common.protocols import Result, create_muc_run
from experiments.common.results import ResultStore
from experiments.common.tables import Table, format_mean_std

SUBSET_NAMES, SUBSET_SIZE = ("stable", "unstable"), 100


def analyze_run(run: CompletedRun) -> Result:
    importance = torch.cat([tensor.flatten(1) for tensor in run.load_importance(1).values()], dim=1)
    importance = importance[:, importance[0] > 0]
    factors = compute_stability_factor(importance[0], importance[1:])
    ranking = factors.argsort(descending=True)
    subsets = {"stable": ranking[:SUBSET_SIZE], "unstable": ranking[-SUBSET_SIZE:]}
    means = {name: float(factors[indices].mean()) for name, indices in subsets.items()} | {"all": float(factors.mean())}
    return {name: importance[:, indices].tolist() for name, indices in subsets.items()} | {"mean_factor": means}


RUN = create_analysis_run(create_muc_run("muc-mas"), "stability", analyze_run)


def create_table(store: ResultStore) -> Table:
    cells = []
    for name, paper_value in (("stable", ""), ("unstable", ""), ("all", "1.5")):
        factor = format_mean_std((result["mean_factor"][name] for result in store.load(RUN)), scale=1)
        cells.append([f"{name} parameters", paper_value, factor, store.get_status(RUN)])
    return Table(["", "mean stability factor, paper", "ours", "status"], cells)


def create_plot(store: ResultStore) -> Figure | None:
    if not (results := store.load(RUN)):
        return None
    figure, panels = create_panels([f"{SUBSET_SIZE} {name} parameters" for name in SUBSET_NAMES], store.get_status(RUN))
    for axes, name in zip(panels, SUBSET_NAMES, strict=True):
        for index, importance in enumerate(results[0][name]):
            axes.plot(importance, linewidth=0.8, label=f"side {index}" if index else "main")
        axes.set(xlabel="parameter", ylabel="importance", yscale="log")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


EXPERIMENT = Experiment(title=__doc__, runs=[RUN], create_table=create_table, create_plot=create_plot)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
