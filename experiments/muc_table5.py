"""MUC's Table 5: the stability factor of MUC-MAS on CIFAR-100."""

from experiments.common.cli import main
from experiments.common.experiment import define_curve_table
from experiments.common.protocols import create_muc_run
from experiments.common.rows import Row

BASE_RUN = create_muc_run("muc-mas")
NO_FACTOR_RUN = BASE_RUN.create_variant("no-factor", strategy={"stability": 1.0})
FIXED_FACTOR_RUN = BASE_RUN.create_variant("fixed-factor", strategy={"stability": 1.5})
ROWS = [
    Row("no factor", NO_FACTOR_RUN, ["82.6", "57.6", "45.4", "36.7", "30.8"]),
    Row("fixed at 1.5", FIXED_FACTOR_RUN, ["82.6", "57.0", "45.6", "37.0", "31.0"]),
    Row("per parameter", BASE_RUN, ["82.6", "58.4", "46.3", "37.9", "31.7"], is_reference=True),
]
EXPERIMENT = define_curve_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
