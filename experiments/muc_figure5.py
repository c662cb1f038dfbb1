"""MUC's Fig. 5: other OOD datasets."""

from experiments.common.cli import main
from experiments.common.experiment import define_curve_figure
from experiments.common.protocols import MUC_DATASETS, MUC_METHOD_LABELS, Run, create_muc_run
from experiments.common.rows import Row
from experiments.common.status import DATASET_LABELS

OOD_DATASETS = ("svhn", "gtsrb", "facescrub")


def create_run(method: str, ood_dataset: str, dataset: str = "cifar100") -> Run:
    run = create_muc_run(method, dataset)
    return run if ood_dataset == run.fields["ood"] else run.create_variant(ood_dataset, ood=ood_dataset)


ROWS = [
    Row(
        f"{MUC_METHOD_LABELS[method]}, {{ood}}",
        create_run(method, ood_dataset, dataset),
        group=DATASET_LABELS[dataset],
        is_reference=ood_dataset == "svhn",
    )
    for dataset in MUC_DATASETS
    for method in ("muc-mas", "muc-lwf")
    for ood_dataset in OOD_DATASETS
]
EXPERIMENT = define_curve_figure(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
