"""MUC's Fig. 3: accuracy with K side classifiers, compared with the baselines."""

from collections.abc import Iterator

from experiments.common.cli import main
from experiments.common.experiment import define_curve_figure
from experiments.common.protocols import MUC_DATASETS, MUC_METHOD_LABELS, Run, create_muc_run
from experiments.common.rows import Row
from experiments.common.status import DATASET_LABELS

DEFAULT_SIDE_COUNT = 3


def create_run(method: str, side_count: int, dataset: str = "cifar100", task_count: int = 5) -> Run:
    run = create_muc_run(method, dataset, task_count)
    if side_count == DEFAULT_SIDE_COUNT:
        return run
    return run.create_variant(f"k{side_count}", model={"side_classifiers": side_count})


def generate_rows(dataset: str, task_count: int) -> Iterator[Row]:
    group = f"{DATASET_LABELS[dataset]}, {task_count} tasks"
    for method, label in MUC_METHOD_LABELS.items():
        if "ood" not in (run := create_muc_run(method, dataset, task_count)).fields:
            yield Row(label, run, group=group)
            continue
        for side_count in (2, 3, 4, 5):
            yield Row(f"{label}, K = {side_count}", create_run(method, side_count, dataset, task_count), group=group)


ROWS = [row for dataset in MUC_DATASETS for task_count in (5, 10) for row in generate_rows(dataset, task_count)]
EXPERIMENT = define_curve_figure(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
