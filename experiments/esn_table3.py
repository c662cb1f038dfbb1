"""ESN's Table 3: CORe50."""

from experiments.common.cli import main
from experiments.common.comparisons import create_comparison_run
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import create_authors_esn_run, create_esn_run, create_joint_esn_run
from experiments.common.rows import Row

BASE_RUN = create_esn_run("core50")
ROWS = [
    Row("ER, 2,500 images", create_comparison_run(BASE_RUN, "er", 2500), ["80.10 ± 0.56"]),
    Row("GDumb, 2,500 images", create_comparison_run(BASE_RUN, "gdumb", 2500), ["74.92 ± 0.25"]),
    Row("BiC, 2,500 images", create_comparison_run(BASE_RUN, "bic", 2500), ["79.28 ± 0.30"]),
    Row("DER++, 2,500 images", create_comparison_run(BASE_RUN, "der++", 2500), ["79.70 ± 0.44"]),
    Row("Co²L, 2,500 images", None, ["79.75 ± 0.84"]),
    Row("DyTox, 2,500 images", None, ["79.21 ± 0.10"]),
    Row("L2P, 2,500 images", None, ["81.07 ± 0.13"]),
    Row("EWC", create_comparison_run(BASE_RUN, "ewc"), ["74.82 ± 0.60"]),
    Row("LwF", create_comparison_run(BASE_RUN, "lwf"), ["75.45 ± 0.40"]),
    Row("L2P", None, ["78.33 ± 0.06"]),
    Row("ESN, our defaults", BASE_RUN, ["91.80 ± 0.31"]),
    Row("ESN, the authors' recipe", create_authors_esn_run("core50"), ["91.80 ± 0.31"]),
    Row("upper bound", create_joint_esn_run("core50"), ["92.50 ± 0.11"]),
]
EXPERIMENT = define_final_metrics_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
