"""ESN's Table 2: 5-Datasets."""

from experiments.common.cli import main
from experiments.common.comparisons import create_comparison_run
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import create_authors_esn_run, create_esn_run, create_joint_esn_run
from experiments.common.rows import Row

BASE_RUN = create_esn_run("five-datasets")
ROWS = [
    Row("ER, 250 images", create_comparison_run(BASE_RUN, "er", 250), ["80.32 ± 0.55", "15.69 ± 0.89"]),
    Row("BiC, 250 images", create_comparison_run(BASE_RUN, "bic", 250), ["78.74 ± 1.41", "21.15 ± 1.00"]),
    Row("DER++, 250 images", create_comparison_run(BASE_RUN, "der++", 250), ["80.81 ± 0.07", "14.38 ± 0.35"]),
    Row("Co²L, 250 images", None, ["82.25 ± 1.17", "17.52 ± 1.35"]),
    Row("ER, 500 images", create_comparison_run(BASE_RUN, "er", 500), ["84.26 ± 0.84", "12.85 ± 0.62"]),
    Row("BiC, 500 images", create_comparison_run(BASE_RUN, "bic", 500), ["85.53 ± 2.06", "10.27 ± 1.32"]),
    Row("DER++, 500 images", create_comparison_run(BASE_RUN, "der++", 500), ["84.88 ± 0.57", "10.46 ± 1.02"]),
    Row("Co²L, 500 images", None, ["86.05 ± 1.03", "12.28 ± 1.44"]),
    Row("fine-tuning", create_comparison_run(BASE_RUN, "naive"), ["20.12 ± 0.42", "94.63 ± 0.68"]),
    Row("EWC", create_comparison_run(BASE_RUN, "ewc"), ["50.93 ± 0.09", "34.94 ± 0.07"]),
    Row("LwF", create_comparison_run(BASE_RUN, "lwf"), ["47.91 ± 0.33", "38.01 ± 0.28"]),
    Row("L2P", None, ["81.14 ± 0.93", "4.64 ± 0.52"]),
    Row("ESN, our defaults", BASE_RUN, ["85.71 ± 1.47", "2.85 ± 0.61"]),
    Row("ESN, the authors' recipe", create_authors_esn_run("five-datasets"), ["85.71 ± 1.47", "2.85 ± 0.61"]),
    Row("upper bound", create_joint_esn_run("five-datasets"), ["94.39 ± 0.21"]),
]
EXPERIMENT = define_final_metrics_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
