"""MUC's Table 4: the penalty weight λ on CIFAR-100."""

from experiments.common.cli import main
from experiments.common.experiment import define_curve_table
from experiments.common.protocols import Run, create_muc_run
from experiments.common.rows import Row


def create_doubled_run(method: str) -> Run:
    return create_muc_run(method).create_variant("doubled", strategy={"strength": 0.02})


ROWS = [
    Row("MAS, λ = 0.01", create_muc_run("mas"), ["82.6", "53.2", "41.2", "33.9", "27.5"]),
    Row("MAS, λ = 0.02", create_doubled_run("mas"), ["82.6", "57.6", "45.4", "36.7", "30.8"]),
    Row("MUC-MAS, λ = 0.01", create_muc_run("muc-mas"), ["82.6", "58.4", "46.3", "37.9", "31.7"]),
    Row("MUC-MAS, λ = 0.02", create_doubled_run("muc-mas"), ["82.6", "59.5", "48.2", "40.8", "34.4"]),
]
EXPERIMENT = define_curve_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
