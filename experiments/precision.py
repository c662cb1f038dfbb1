"""bfloat16 compared with float32, on CIFAR-100."""

from dataclasses import replace

from experiments.common.cli import main
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import create_esn_run, create_muc_run
from experiments.common.rows import Row

MUC_RUN = replace(
    create_muc_run("muc-lwf"), short_fields={"first_experiences": 2, "train_per_class": 100, "epochs": 10}
)
ROWS = [
    Row(precision, run.create_variant(precision, precision=precision), group=method_label)
    for method_label, run in (("ESN", create_esn_run()), ("MUC-LwF", MUC_RUN))
    for precision in ("float32", "bfloat16")
]
EXPERIMENT = define_final_metrics_table(__doc__, ROWS, seed_count=1, size="short")


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
