"""MUCPlus compared with MUC-LwF."""

from dataclasses import replace

from experiments.common.cli import main
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import FASHION_MNIST, create_muc_run
from experiments.common.rows import Row

METHOD_LABELS = {"muc-lwf": "MUC-LwF", "muc-plus": "MUCPlus"}
FASHION_MNIST_SHORT_FIELDS = {"epochs": 10, "train_per_class": 500, "test_per_class": 200}
ROWS = [
    Row(
        label,
        create_muc_run(method, task_count=task_count),
        group=f"CIFAR-100, {task_count} tasks",
        is_reference=method == "muc-lwf",
    )
    for task_count in (5, 10)
    for method, label in METHOD_LABELS.items()
]
for method, label in METHOD_LABELS.items():
    run = replace(create_muc_run(method, FASHION_MNIST), short_fields=FASHION_MNIST_SHORT_FIELDS)
    ROWS.append(Row(label, run, group="Fashion-MNIST, 5 tasks"))
EXPERIMENT = define_final_metrics_table(__doc__, ROWS, seed_count=1)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
