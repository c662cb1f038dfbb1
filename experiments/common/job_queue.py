"""Execution of a queue of runs within a time limit."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from avalanche_esn_muc.benchmarks.named import list_ood_sources, read_dataset
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.directory import is_run_finished
from experiments.common.protocols import Run
from experiments.common.runner import ExperimentRunner
from experiments.common.time_limit import TimeLimitReached, limit_time

MARKER_FILENAME = ".temporary"
"""Marks a directory that a queue created and may therefore delete. Contains the `Job.directory_key` of its job."""

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    run: Run
    seed: int

    @property
    def label(self) -> str:
        return f"{self.run.name}, seed {self.seed}"

    @property
    def directory_key(self) -> str:
        """Equal for the jobs that use the same run directory."""
        return f"{self.run.directory_name}.{self.seed}"


@dataclass
class QueueReport:
    """The outcome of one call of `execute_jobs`."""

    finished: list[Job] = field(default_factory=list)
    skipped: dict[str, list[Job]] = field(default_factory=dict)
    """The jobs whose data is unavailable, keyed by error message."""
    failed: list[Job] = field(default_factory=list)
    pending: list[Job] = field(default_factory=list)
    """All jobs that still have no result file."""
    reached_time_limit: bool = False


def execute_jobs(runner: ExperimentRunner, jobs: Sequence[Job], seconds: float) -> QueueReport:
    """Execute the `jobs` that have no result file, in order, for at most `seconds`.

    The job that the limit interrupts resumes from its checkpoint in the next call. Directories that a queue created are
    deleted when no pending job needs them.
    """
    report, find_data_error = QueueReport(), cache(_find_data_error)
    try:
        with limit_time(seconds):
            for job in jobs:
                if runner.has_result(*job):
                    continue
                try:
                    config = runner.get_config(*job)
                except ValueError as config_error:
                    error = str(config_error)
                else:
                    error = find_data_error(_read_training_data, config.data)
                    error = error or (config.ood and find_data_error(list_ood_sources, config.ood))
                if error:
                    report.skipped.setdefault(error, []).append(job)
                else:
                    (report.finished if _execute_job(runner, job, config) else report.failed).append(job)
    except TimeLimitReached:
        report.reached_time_limit = True
    report.pending = [job for job in jobs if not runner.has_result(*job)]
    _delete_temporary_directories(runner, report)
    return report


def _read_training_data(source: Path) -> object:
    return read_dataset(source)


def _find_data_error(read: Callable[[Path], object], source: Path) -> str | None:
    """Return the error message if `source` can be neither read nor downloaded."""
    try:
        read(source)
    except ValueError as error:
        return str(error)
    return None


def _execute_job(runner: ExperimentRunner, job: Job, config: RunConfig) -> bool:
    """Return whether `job` succeeded. A failure is logged, not raised, so that it does not block later jobs."""
    print(f"Running {job.label}", flush=True)
    for directory in (runner.get_run_directory(job.run, config), runner.cache_directory):
        if not directory.exists():
            directory.mkdir(parents=True)
            (directory / MARKER_FILENAME).write_text(job.directory_key)
    try:
        runner.execute_run(job.run, config)
    except Exception:
        logger.exception("%s failed", job.label)
        return False
    return True


def _delete_temporary_directories(runner: ExperimentRunner, report: QueueReport) -> None:
    required_keys = {job.directory_key for job in report.pending}
    for marker in list((runner.root_directory / runner.size).glob(f"*/{MARKER_FILENAME}")):
        if marker.read_text() not in required_keys and is_run_finished(marker.parent):
            shutil.rmtree(marker.parent)
    if not (report.reached_time_limit or report.failed) and (runner.cache_directory / MARKER_FILENAME).exists():
        shutil.rmtree(runner.cache_directory)
