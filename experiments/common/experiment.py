"""The definition of an experiment: its runs, its table and its plot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from matplotlib.figure import Figure

from experiments.common.plots import plot_curves
from experiments.common.protocols import Result, Run
from experiments.common.results import ResultStore
from experiments.common.rows import Row
from experiments.common.tables import Table, create_curve_table, create_final_metrics_table, create_metrics_table

SCRIPT_NAMES = sorted(
    path.stem
    for pattern in ("esn_*.py", "muc_*.py", "plus_*.py", "precision.py")
    for path in Path(__file__).parents[1].glob(pattern)
)
"""The modules of `experiments` that define an `EXPERIMENT`."""


@dataclass(frozen=True, kw_only=True)
class Experiment:
    title: str
    runs: Sequence[Run]
    create_table: Callable[[ResultStore], Table]
    create_plot: Callable[[ResultStore], Figure | None] = lambda store: None
    """Returns None if there is nothing to plot."""
    seed_count: int = 1
    """The default of `--seeds`."""
    size: str = "full"
    """The default of `--size`."""


def load_experiment(script_name: str) -> Experiment:
    return import_module(f"experiments.{script_name}").EXPERIMENT


def define_final_metrics_table(title: str, rows: Sequence[Row], seed_count: int = 5, size: str = "full") -> Experiment:
    """Return an experiment that tabulates the final accuracy and forgetting of `rows`."""
    runs, create_table = [row.run for row in rows if row.run], partial(create_final_metrics_table, rows)
    return Experiment(title=title, runs=runs, create_table=create_table, seed_count=seed_count, size=size)


def define_curve_table(title: str, rows: Sequence[Row]) -> Experiment:
    """Return an experiment that tabulates the accuracy of `rows` after each task."""
    runs = [row.run for row in rows if row.run]
    return Experiment(title=title, runs=runs, create_table=partial(create_curve_table, rows), seed_count=3)


def define_curve_figure(title: str, rows: Sequence[Row]) -> Experiment:
    """Return an experiment that tabulates and plots the accuracy of `rows` after each task."""
    return replace(define_curve_table(title, rows), create_plot=partial(plot_curves, rows))


def define_metrics_table(
    title: str, runs: Mapping[str, Run], columns: Mapping[str, Callable[[Result], float]]
) -> Experiment:
    """Return an experiment at the short size that tabulates `columns` of the results of `runs`, keyed by row label."""
    return Experiment(
        title=title, runs=list(runs.values()), create_table=partial(create_metrics_table, runs, columns), size="short"
    )
