"""MUC's Table 1: the forgetting ratio, relative to joint training on the tasks so far."""

from collections.abc import Sequence
from statistics import fmean

import torch

from avalanche_esn_muc.training.metrics import compute_forgetting_ratio
from experiments.common.cli import main
from experiments.common.experiment import Experiment
from experiments.common.protocols import MUC_DATASETS, MUC_METHOD_LABELS, Result, Run, create_muc_run
from experiments.common.results import NOT_RUN, ResultStore
from experiments.common.status import DATASET_LABELS
from experiments.common.tables import Table, format_mean_std

BENCHMARKS = [(dataset, task_count) for dataset in MUC_DATASETS for task_count in (10, 5)]
PAPER_VALUES = {
    ("cifar100", 10): {"mas": "-0.55", "muc-mas": "-0.50", "lwf": "-0.33", "muc-lwf": "-0.29"},
    ("cifar100", 5): {"lwf": "-0.28", "muc-lwf": "-0.24"},
}


def create_joint_runs(dataset: str, task_count: int) -> list[Run]:
    """Return the reference runs: joint training on the first 2, 3, ..., `task_count` tasks."""
    run = create_muc_run("lwf", dataset, task_count)
    counts = range(2, task_count + 1)
    return [run.create_variant(f"joint-{count}", joint=True, first_experiences=count) for count in counts]


def compute_mean_ratio(result: Result, joint_results: Sequence[Result]) -> float:
    """Average the forgetting ratio over all tasks except the first. `joint_results` has one reference for each."""
    ratios = []
    for count, (accuracies, joint) in enumerate(zip(result["accuracy_matrix"][1:], joint_results, strict=True), 2):
        accuracy_pair = torch.tensor([accuracies[:count], joint["accuracy_matrix"][-1][:count]])
        ratios.append(compute_forgetting_ratio(*accuracy_pair, sum(map(len, result["stage_classes"][:count]))))
    return fmean(ratios)


def load_mean_ratios(run: Run, store: ResultStore) -> list[float]:
    """Return the mean ratio of each seed of `run` that has all its references. `store` must have one size."""
    joint_results = [store.load(joint) for joint in create_joint_runs(run.fields["data"], run.fields["experiences"])]
    means = []
    for result in store.load(run):
        seed, reference_count = result["settings"]["seed"], len(result["accuracy_matrix"]) - 1
        references = [
            each for seeds in joint_results[:reference_count] for each in seeds if each["settings"]["seed"] == seed
        ]
        if len(references) == reference_count:
            means.append(compute_mean_ratio(result, references))
    return means


def create_table(store: ResultStore) -> Table:
    cells = []
    for dataset, task_count in BENCHMARKS:
        runs = {method: create_muc_run(method, dataset, task_count) for method in MUC_METHOD_LABELS}
        measured_stores = (
            size_store
            for size_store in map(store.restrict_to_size, store.sizes)
            if any(load_mean_ratios(run, size_store) for run in runs.values())
        )
        size_store = next(measured_stores, None)
        for method, run in runs.items():
            label = f"{DATASET_LABELS[dataset]}, {task_count} tasks: {MUC_METHOD_LABELS[method]}"
            paper_value = PAPER_VALUES.get((dataset, task_count), {}).get(method, "")
            ratios = load_mean_ratios(run, size_store) if size_store else []
            cells.append(
                [
                    label,
                    paper_value,
                    format_mean_std(ratios, scale=1),
                    size_store.get_status(run) if ratios else NOT_RUN,
                ]
            )
    return Table(["", "mean ratio, paper", "ours", "status"], cells)


RUNS = [create_muc_run(method, *benchmark) for benchmark in BENCHMARKS for method in MUC_METHOD_LABELS]
RUNS += [run for benchmark in BENCHMARKS for run in create_joint_runs(*benchmark)]
EXPERIMENT = Experiment(title=__doc__, runs=RUNS, create_table=create_table, seed_count=3)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
