"""The rows of a table or plot, and the selection of the size at which they are compared."""

from collections.abc import Sequence
from typing import NamedTuple

from experiments.common.protocols import Result, Run
from experiments.common.results import NOT_RUN, OTHER_SIZE, ResultStore
from experiments.common.status import get_dataset_label, get_substitute_label


class Row(NamedTuple):
    """The specification of a table row or a plotted line."""

    label: str
    """`{ood}` is replaced with the OOD dataset that the run used."""
    run: Run | None
    """None for a method whose results are only quoted from the paper."""
    paper_values: Sequence[str] = ()
    """As printed in the paper."""
    group: str = ""
    """Rows of the same group are compared with each other, and are therefore read at the same size."""
    is_reference: bool = False
    """Whether the row only provides a reference for the group's other rows, which then determine the size."""


class MeasuredRow(NamedTuple):
    """A row with its results at the size of its group."""

    row: Row
    size: str
    results: list[Result]
    """One per seed. Empty if the row is not measured at `size`."""
    status: str

    @property
    def label(self) -> str:
        if "{ood}" not in self.row.label:
            return self.row.label
        ood_label = get_dataset_label(self.row.run.fields["ood"])
        if self.results and (substitute := get_substitute_label(self.row.run, self.results[0], "ood")):
            ood_label = f"{substitute} (substitute for {ood_label})"
        return self.row.label.replace("{ood}", ood_label)

    @property
    def full_label(self) -> str:
        return f"{self.row.group}: {self.label}" if self.row.group else self.label


def select_size(rows: Sequence[Row], store: ResultStore) -> str:
    """Return the largest size at which one of `rows` is measured, preferring rows that are not references."""
    for candidates in ([row for row in rows if not row.is_reference], rows):
        if measured_sizes := {store.get_size(row.run) for row in candidates if row.run} - {None}:
            return min(measured_sizes, key=store.sizes.index)
    return store.sizes[0]


def load_rows(rows: Sequence[Row], store: ResultStore) -> list[MeasuredRow]:
    """Load the results of `rows`, at one size per group."""
    sizes = {
        group: select_size([row for row in rows if row.group == group], store) for group in {row.group for row in rows}
    }
    measured_rows = []
    for row in rows:
        size_store = store.restrict_to_size(sizes[row.group])
        if (status := size_store.get_status(row.run)) == NOT_RUN and store.get_size(row.run):
            status = OTHER_SIZE
        measured_rows.append(MeasuredRow(row, sizes[row.group], size_store.load(row.run), status))
    return measured_rows
