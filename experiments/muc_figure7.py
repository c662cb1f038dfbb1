"""MUC's Fig. 7: t-SNE of each earlier model's soft labels for one class of the last task."""

import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from experiments.common.analysis import CompletedRun, compute_outputs, create_analysis_run
from experiments.common.cli import main
from experiments.common.experiment import Experiment
from experiments.common.plots import create_panels
from experiments.common.protocols import Result, create_muc_run
from experiments.common.results import ResultStore
from experiments.common.tables import Table, format_mean_std

IMAGE_COUNT, TEMPERATURE = 100, 2


def analyze_run(run: CompletedRun) -> Result:
    dataset = run.get_train_dataset(run.task_count).eval()
    indices = [index for index, target in enumerate(dataset.targets) if target == dataset.targets[0]]
    subset = dataset.subset(indices[:IMAGE_COUNT])
    points, distances = [], []
    for model in map(run.load_model, range(1, run.task_count)):
        features = compute_outputs(model.encode, subset)
        soft_labels = (torch.cat([head(features) for head in model.heads], dim=2).detach() / TEMPERATURE).softmax(dim=2)
        distances.append(float((soft_labels[:, 1:] - soft_labels[:, :1]).abs().sum(dim=2).mean()))
        tsne = TSNE(perplexity=min(30, len(subset)), random_state=0)
        embedding = tsne.fit_transform(soft_labels.transpose(0, 1).flatten(0, 1))
        points.append(embedding.astype(float).round(2).reshape(-1, len(subset), 2).tolist())
    return {"points": points, "distances": distances}


RUN = create_analysis_run(create_muc_run("muc-lwf"), "soft-labels", analyze_run)


def create_table(store: ResultStore) -> Table:
    distances_by_task = zip(*(result["distances"] for result in store.load(RUN)), strict=True)
    distances = ", ".join(format_mean_std(values, scale=1) for values in distances_by_task)
    header = ["", "mean L1 distance of soft labels, after each earlier task", "status"]
    return Table(header, [["side to main classifier", distances, store.get_status(RUN)]])


def create_plot(store: ResultStore) -> Figure | None:
    if not (results := store.load(RUN)):
        return None
    titles = [f"after task {index + 1}" for index in range(len(results[0]["points"]))]
    figure, panels = create_panels(titles, store.get_status(RUN), max_columns=4, panel_width=2.4)
    for axes, points_by_classifier in zip(panels, results[0]["points"], strict=True):
        for index, points in enumerate(points_by_classifier):
            axes.scatter(*zip(*points, strict=True), s=5, label=f"side {index}" if index else "main")
        axes.set(xticks=[], yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


EXPERIMENT = Experiment(title=__doc__, runs=[RUN], create_table=create_table, create_plot=create_plot)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
