"""ESN's tokens per step, compared on a validation split of 20% of CIFAR-100's training images."""

from dataclasses import replace

from experiments.common.cli import main
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import create_esn_run
from experiments.common.rows import Row

BASE_RUN = create_esn_run().create_variant("validation", validation=True)
SUBSET_RUN = replace(BASE_RUN, name="esn-validation")
ROWS = [
    Row("24 tokens (default)", BASE_RUN, group="fewer tokens"),
    Row("8 tokens", BASE_RUN.create_variant("8-tokens", model={"tokens_per_step": 8}), group="fewer tokens"),
    Row("all tokens", SUBSET_RUN.create_variant("all-tokens", model={"tokens_per_step": None}), group="more tokens"),
    Row("24 tokens", SUBSET_RUN.create_variant("24-tokens", model={"tokens_per_step": 24}), group="more tokens"),
]
EXPERIMENT = define_final_metrics_table(__doc__, ROWS, seed_count=1)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
