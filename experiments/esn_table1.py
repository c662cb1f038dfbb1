"""ESN's Table 1: Split CIFAR-100."""

from experiments.common.analysis import create_heads_only_run
from experiments.common.cli import main
from experiments.common.comparisons import create_comparison_run
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import (
    create_adapter_variant,
    create_authors_esn_run,
    create_esn_run,
    create_joint_esn_run,
    create_plus_variant,
)
from experiments.common.rows import Row

BASE_RUN = create_esn_run("cifar100")
ADAPTER_RUN = create_adapter_variant(BASE_RUN)
ROWS = [
    Row("ER, 1,000 images", create_comparison_run(BASE_RUN, "er", 1000), ["67.87 ± 0.57", "33.33 ± 1.28"]),
    Row("BiC, 1,000 images", create_comparison_run(BASE_RUN, "bic", 1000), ["66.11 ± 1.76", "35.24 ± 1.64"]),
    Row("GDumb, 1,000 images", create_comparison_run(BASE_RUN, "gdumb", 1000), ["67.14 ± 0.37"]),
    Row("DER++, 1,000 images", create_comparison_run(BASE_RUN, "der++", 1000), ["61.06 ± 0.87", "39.87 ± 0.99"]),
    Row("Co²L, 1,000 images", None, ["72.15 ± 1.32", "28.55 ± 1.56"]),
    Row("DyTox, 1,000 images", None, ["77.61 ± 0.92", "8.26 ± 0.38"]),
    Row("ER, 5,000 images", create_comparison_run(BASE_RUN, "er", 5000), ["82.53 ± 0.17", "16.46 ± 0.25"]),
    Row("BiC, 5,000 images", create_comparison_run(BASE_RUN, "bic", 5000), ["81.42 ± 0.85", "17.31 ± 1.02"]),
    Row("GDumb, 5,000 images", create_comparison_run(BASE_RUN, "gdumb", 5000), ["81.67 ± 0.02"]),
    Row("DER++, 5,000 images", create_comparison_run(BASE_RUN, "der++", 5000), ["83.94 ± 0.34", "14.55 ± 0.73"]),
    Row("Co²L, 5,000 images", None, ["82.49 ± 0.89", "17.48 ± 1.80"]),
    Row("DyTox, 5,000 images", None, ["88.15 ± 0.28", "3.64 ± 0.19"]),
    Row("fine-tuning", create_comparison_run(BASE_RUN, "naive"), ["33.61 ± 0.85", "86.87 ± 0.20"]),
    Row("EWC", create_comparison_run(BASE_RUN, "ewc"), ["47.01 ± 0.29", "33.27 ± 1.17"]),
    Row("LwF", create_comparison_run(BASE_RUN, "lwf"), ["60.69 ± 0.63", "27.77 ± 2.17"]),
    Row("L2P", None, ["83.86 ± 0.28", "7.35 ± 0.38"]),
    Row("ESN, our defaults", BASE_RUN, ["86.34 ± 0.52", "4.76 ± 0.14"]),
    Row(
        "ESN with adapters",
        create_heads_only_run(create_plus_variant(ADAPTER_RUN), ADAPTER_RUN.name),
        ["86.34 ± 0.52", "4.76 ± 0.14"],
    ),
    Row("ESN, the authors' recipe", create_authors_esn_run("cifar100"), ["86.34 ± 0.52", "4.76 ± 0.14"]),
    Row("upper bound", create_joint_esn_run("cifar100"), ["91.27 ± 0.18"]),
]
EXPERIMENT = define_final_metrics_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
