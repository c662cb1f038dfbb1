"""The command line of the experiment scripts."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments.common.experiment import Experiment
from experiments.common.protocols import SIZES
from experiments.common.results import COMMITTED_DIRECTORY, ResultStore
from experiments.common.runner import ExperimentRunner

EPILOG = "Finished runs are skipped and interrupted runs are resumed. See docs/reproduction.md."


def parse_dataset_directory(argument: str) -> tuple[str, Path]:
    name, separator, directory = argument.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=DIRECTORY, got {argument!r}")
    return name, Path(directory).expanduser()


def create_parser(description: str, default_size: str) -> argparse.ArgumentParser:
    """Return a parser with the options that `create_runner` reads."""
    parser = argparse.ArgumentParser(description=description, epilog=EPILOG)
    parser.add_argument("--size", choices=(*SIZES, "smoke"), default=default_size, help="default: %(default)s")
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        default=[],
        type=parse_dataset_directory,
        metavar="NAME=DIRECTORY",
        help="read a dataset, or a substitute for it, from a directory",
    )
    parser.add_argument(
        "--runs", type=Path, default=Path("runs"), help="directory for runs, their cache and tables (default: runs)"
    )
    parser.add_argument("--results", type=Path, help="directory for result files (default: experiments/results)")
    return parser


def create_runner(options: argparse.Namespace) -> ExperimentRunner:
    """Return the runner that `options` specify, and enable the library's progress log."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("avalanche_esn_muc").setLevel(logging.INFO)
    default_directory = options.runs / "smoke/results" if options.size == "smoke" else COMMITTED_DIRECTORY
    store = ResultStore(options.results or default_directory, (options.size,))
    return ExperimentRunner(options.runs, options.size, store, dict(options.data))


def write_outputs(experiment: Experiment, store: ResultStore, path_stem: Path) -> None:
    """Write the table as `path_stem`.{md,csv,tex}, and any plot as `path_stem`.png."""
    table = experiment.create_table(store)
    path_stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix, text in ((".md", table.to_markdown()), (".csv", table.to_csv()), (".tex", table.to_latex())):
        path_stem.with_suffix(suffix).write_text(text, encoding="utf-8")
    if figure := experiment.create_plot(store):
        figure.savefig(path_stem.with_suffix(".png"))


def main(experiment: Experiment, script_path: str, arguments: Sequence[str] | None = None) -> None:
    """Execute the missing runs of `experiment`, and write its outputs under the name of `script_path`."""
    run_names = list(dict.fromkeys(run.name for run in experiment.runs))
    parser = create_parser(experiment.title, experiment.size)
    parser.add_argument(
        "--seeds", type=int, metavar="N", help=f"use seeds 0 to N - 1 (default: {experiment.seed_count})"
    )
    parser.add_argument("--only", nargs="+", choices=run_names, metavar="RUN", help=", ".join(run_names))
    options = parser.parse_args(arguments)
    runner = create_runner(options)
    runs = [run for run in experiment.runs if run.name in (options.only or run_names)]
    errors = runner.execute_missing_runs(runs, options.seeds or (1 if runner.is_smoke_test else experiment.seed_count))
    path_stem = options.runs / options.size / "tables" / Path(script_path).stem
    write_outputs(experiment, runner.store, path_stem)
    print(f"{experiment.title}\n\n{experiment.create_table(runner.store).to_markdown()}\nWritten to {path_stem}.*")
    if errors:
        sys.exit("\n".join(errors))
