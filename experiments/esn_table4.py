"""ESN's Table 4: Split DomainNet."""

from experiments.common.cli import main
from experiments.common.comparisons import create_comparison_run
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import create_authors_esn_run, create_esn_run, create_joint_esn_run
from experiments.common.rows import Row

BASE_RUN = create_esn_run("split-domainnet")
ROWS = [
    Row("ER, 250 images", create_comparison_run(BASE_RUN, "er", 250), ["64.54 ± 1.06", "28.21 ± 0.45"]),
    Row("BiC, 250 images", create_comparison_run(BASE_RUN, "bic", 250), ["66.99 ± 1.27", "19.91 ± 0.23"]),
    Row("DER++, 250 images", create_comparison_run(BASE_RUN, "der++", 250), ["70.18 ± 0.37", "21.31 ± 0.55"]),
    Row("DyTox, 250 images", None, ["77.16 ± 0.72", "6.88 ± 0.31"]),
    Row("ER, 500 images", create_comparison_run(BASE_RUN, "er", 500), ["70.90 ± 1.35", "21.49 ± 0.61"]),
    Row("BiC, 500 images", create_comparison_run(BASE_RUN, "bic", 500), ["68.19 ± 1.22", "21.76 ± 0.39"]),
    Row("DER++, 500 images", create_comparison_run(BASE_RUN, "der++", 500), ["74.61 ± 0.27", "16.65 ± 0.94"]),
    Row("DyTox, 500 images", None, ["79.6 ± 0.91", "5.87 ± 0.20"]),
    Row("fine-tuning", create_comparison_run(BASE_RUN, "naive"), ["35.66 ± 2.73", "59.89 ± 2.05"]),
    Row("EWC", create_comparison_run(BASE_RUN, "ewc"), ["22.35 ± 1.86", "76.11 ± 1.28"]),
    Row("LwF", create_comparison_run(BASE_RUN, "lwf"), ["28.86 ± 1.92", "64.91 ± 1.01"]),
    Row("L2P", None, ["45.65 ± 0.82", "15.26 ± 0.51"]),
    Row("ESN, our defaults", BASE_RUN, ["68.76 ± 0.12", "5.75 ± 0.23"]),
    Row("ESN, the authors' recipe", create_authors_esn_run("split-domainnet"), ["68.76 ± 0.12", "5.75 ± 0.23"]),
    Row("upper bound", create_joint_esn_run("split-domainnet"), ["82.53 ± 0.44"]),
]
EXPERIMENT = define_final_metrics_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
