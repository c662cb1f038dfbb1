"""ESN's Table 6: the anchor Δ on Split CIFAR-100."""

from experiments.common.cli import main
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import Run, create_esn_run
from experiments.common.rows import Row

DEFAULT_ANCHOR = -10
PAPER_VALUES = {
    0: ["85.96", "5.08"],
    -1: ["85.60", "5.21"],
    -3: ["85.59", "5.56"],
    -5: ["86.20", "4.59"],
    -10: ["86.34", "4.76"],
    -15: ["86.25", "4.98"],
}


def create_run(anchor: int) -> Run:
    run = create_esn_run()
    return run if anchor == DEFAULT_ANCHOR else run.create_variant(f"anchor{anchor}", strategy={"anchor": anchor})


ROWS = [Row(f"Δ = {anchor}", create_run(anchor), values) for anchor, values in PAPER_VALUES.items()]
EXPERIMENT = define_final_metrics_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
