"""MUC's Fig. 8: five tasks with and without 2,000 exemplars."""

from collections.abc import Iterator

from experiments.common.cli import main
from experiments.common.comparisons import create_comparison_run
from experiments.common.experiment import define_curve_figure
from experiments.common.protocols import MUC_DATASETS, MUC_METHOD_LABELS, Run, create_muc_run
from experiments.common.rows import Row
from experiments.common.status import DATASET_LABELS

EXEMPLAR_COUNT = 2000


def create_exemplar_run(method: str, dataset: str = "cifar100") -> Run:
    return create_muc_run(method, dataset).create_variant("exemplars", strategy={"exemplars": EXEMPLAR_COUNT})


def generate_rows(dataset: str) -> Iterator[Row]:
    group = DATASET_LABELS[dataset]
    for method, label in MUC_METHOD_LABELS.items():
        yield Row(label, create_muc_run(method, dataset), group=group, is_reference=True)
        yield Row(f"{label} with exemplars", create_exemplar_run(method, dataset), group=group)
    yield Row("iCaRL", create_comparison_run(create_muc_run("lwf", dataset), "icarl", EXEMPLAR_COUNT), group=group)


EXPERIMENT = define_curve_figure(__doc__, [row for dataset in MUC_DATASETS for row in generate_rows(dataset)])


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
