"""Tables that compare our results with the papers', as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, groupby
from statistics import fmean, stdev

from experiments.common.pages import format_markdown_table
from experiments.common.protocols import Result, Run
from experiments.common.results import UNMEASURED_STATUSES, ResultStore, compute_accuracy_curve
from experiments.common.rows import Row, load_rows

LATEX_SYMBOLS = {"±": r"$\pm$", "Δ": r"$\Delta$", "λ": r"$\lambda$", "²": r"$^2$", "−": "$-$", "§": r"\S{}"}


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    """The first cell of a row is its label, and the last its status."""

    def to_markdown(self) -> str:
        """Format the measured rows without empty columns, and name the other rows in a line below."""
        paragraphs = []
        if rows := [row for row in self.rows if row[-1] not in UNMEASURED_STATUSES]:
            is_filled = [any(column) for column in zip(*rows, strict=True)]
            header, *rows = (list(compress(row, is_filled)) for row in (self.header, *rows))
            paragraphs.append(format_markdown_table(header, rows))
        labels_by_status = {status: self._list_labels(status) for status in UNMEASURED_STATUSES}
        if sentences := [
            f"{status.capitalize()}: {'; '.join(labels)}." for status, labels in labels_by_status.items() if labels
        ]:
            paragraphs.append(" ".join(sentences) + "\n")
        return "\n".join(paragraphs)

    def _list_labels(self, status: str) -> list[str]:
        """List the rows with `status`. Consecutive labels of the form "GROUP: ROW" name their group once."""
        labels = []
        for group, group_rows in groupby(self.rows, lambda row: row[0].rpartition(": ")[0]):
            statuses = {row[0].rpartition(": ")[2]: row[-1] for row in group_rows}
            names = [name for name, row_status in statuses.items() if row_status == status]
            if group and names:
                names = [f"{group} ({'all rows' if len(names) == len(statuses) else '; '.join(names)})"]
            labels += names
        return labels

    def to_csv(self) -> str:
        stream = io.StringIO()
        csv.writer(stream, lineterminator="\n").writerows([self.header, *self.rows])
        return stream.getvalue()

    def to_latex(self) -> str:
        def format_row(cells: list[str]) -> str:
            escaped = (re.sub(r"([&%#_${}])", r"\\\1", cell).translate(str.maketrans(LATEX_SYMBOLS)) for cell in cells)
            return " & ".join(escaped) + r" \\"

        body = [r"\hline", format_row(self.header), r"\hline", *map(format_row, self.rows), r"\hline"]
        return "\n".join([rf"\begin{{tabular}}{{{'l' * len(self.header)}}}", *body, r"\end{tabular}", ""])


def format_mean_std(values: Iterable[float | None], scale: float = 100, digits: int = 2) -> str:
    """Format the mean of `values` times `scale`, with the sample standard deviation if there are several."""
    scaled_values = [scale * value for value in values if value is not None]
    mean = f"{fmean(scaled_values):.{digits}f}" if scaled_values else ""
    return f"{mean} ± {stdev(scaled_values):.{digits}f}" if len(scaled_values) > 1 else mean


def create_final_metrics_table(rows: Sequence[Row], store: ResultStore) -> Table:
    """Tabulate the final average accuracy and the final forgetting (FAA and FF in the ESN paper)."""
    cells = []
    for measured in load_rows(rows, store):
        paper_values, results = [*measured.row.paper_values, "", ""], measured.results
        accuracy = format_mean_std(result["final_accuracy"] for result in results)
        forgetting = format_mean_std(each["final_forgetting"] for each in results if len(each["accuracy_matrix"]) > 1)
        cells.append([measured.full_label, paper_values[0], accuracy, paper_values[1], forgetting, measured.status])
    if not any(row.paper_values for row in rows):
        return Table(["", "accuracy", "forgetting", "status"], [[*line[:5:2], line[5]] for line in cells])
    return Table(["", "accuracy, paper", "accuracy, ours", "forgetting, paper", "forgetting, ours", "status"], cells)


def create_curve_table(rows: Sequence[Row], store: ResultStore) -> Table:
    """Tabulate the accuracy after each task."""
    cells = []
    for measured in load_rows(rows, store):
        curves = map(compute_accuracy_curve, measured.results)
        accuracies = (format_mean_std(values, digits=1) for values in zip(*curves, strict=True))
        cells.append(
            [measured.full_label, ", ".join(measured.row.paper_values), ", ".join(accuracies), measured.status]
        )
    return Table(["", "accuracy after each task, paper", "accuracy after each task, ours", "status"], cells)


def create_metrics_table(
    runs: Mapping[str, Run], columns: Mapping[str, Callable[[Result], float]], store: ResultStore
) -> Table:
    """Tabulate fractions in percent, with one row per entry of `runs` and one column per entry of `columns`."""
    rows = [
        [
            label,
            *(format_mean_std(map(get_value, store.load(run))) for get_value in columns.values()),
            store.get_status(run),
        ]
        for label, run in runs.items()
    ]
    return Table(["", *columns, "status"], rows)
