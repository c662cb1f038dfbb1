"""MUC's Table 3: one-stage and two-stage training on CIFAR-100."""

from experiments.common.cli import main
from experiments.common.experiment import define_curve_table
from experiments.common.protocols import MUC_METHOD_LABELS, Run, create_muc_run
from experiments.common.rows import Row


def create_one_stage_run(method: str) -> Run:
    return create_muc_run(method).create_variant("one-stage", strategy={"one_stage": True})


ROWS = [
    row
    for method in ("muc-mas", "muc-lwf")
    for row in (
        Row("one-stage", create_one_stage_run(method), group=MUC_METHOD_LABELS[method]),
        Row("two-stage", create_muc_run(method), group=MUC_METHOD_LABELS[method], is_reference=True),
    )
]
EXPERIMENT = define_curve_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
