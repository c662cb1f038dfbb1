"""PACS as a substitute for CORe50 and Split DomainNet (ESN's Tables 3 and 4)."""

from statistics import fmean

from experiments.common.cli import main
from experiments.common.experiment import Experiment
from experiments.common.pacs import CROSS_DOMAIN_STREAM, DOMAIN_STREAM
from experiments.common.protocols import create_esn_run, create_joint_esn_run
from experiments.common.results import ResultStore
from experiments.common.rows import Row, load_rows
from experiments.common.tables import Table, format_mean_std

ROWS = [
    Row(label, create_run(stream_name), group=group)
    for group, stream_name in (("domain-incremental", DOMAIN_STREAM), ("cross-domain", CROSS_DOMAIN_STREAM))
    for label, create_run in (("ESN", create_esn_run), ("upper bound", create_joint_esn_run))
]


def create_table(store: ResultStore) -> Table:
    cells = []
    for measured in load_rows(ROWS, store):
        final_accuracies = [result["accuracy_matrix"][-1] for result in measured.results]
        has_test_domain = measured.row.run.fields["data"] == DOMAIN_STREAM
        trained = format_mean_std(fmean(values[:-1] if has_test_domain else values) for values in final_accuracies)
        held_out = format_mean_std(values[-1] for values in final_accuracies if has_test_domain)
        cells.append([measured.full_label, trained, held_out, measured.status])
    return Table(["", "accuracy on the trained domains", "on the held-out domain", "status"], cells)


EXPERIMENT = Experiment(title=__doc__, runs=[row.run for row in ROWS], create_table=create_table, seed_count=3)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
