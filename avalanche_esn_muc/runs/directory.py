"""The layout, validation and locking of a run directory."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.files import read_json, write_json

FORMAT_VERSION = 2
SETTINGS_FILENAME = "settings.json"
RESULTS_FILENAME = "results.json"
"""Written last, so its presence marks a run as finished."""
PENDING_RESULTS_FILENAME = ".results.pending.json"
"""Holds the results while the checkpoints are deleted, so that a kill neither loses work nor leaves checkpoints."""
REPORT_FILENAME = "report.html"
LOCK_FILENAME = ".lock"
CHECKPOINTS_DIRECTORY_NAME = "checkpoints"


def get_stage_directory(run_directory: Path, stage_number: int) -> Path:
    """Return the directory of the model after stage `stage_number` of the run, counted from 1."""
    return run_directory / "stages" / str(stage_number)


def is_run_finished(run_directory: Path) -> bool:
    """Return whether `run_directory` contains a finished run."""
    return (run_directory / RESULTS_FILENAME).is_file()


def read_format_version(run_directory: Path) -> int:
    """Return the format version of the run that was started in `run_directory`, or the current one if there is none."""
    settings_path = run_directory / SETTINGS_FILENAME
    return (
        int(read_json(settings_path, FORMAT_VERSION)["format_version"]) if settings_path.is_file() else FORMAT_VERSION
    )


def delete_checkpoints(run_directory: Path) -> None:
    """Delete the checkpoints of a run, which include the tokens of its images."""
    if (run_directory / CHECKPOINTS_DIRECTORY_NAME).exists():
        shutil.rmtree(run_directory / CHECKPOINTS_DIRECTORY_NAME)


def commit_pending_results(run_directory: Path) -> dict[str, Any] | None:
    """If the run has pending results, delete its checkpoints, mark it as finished and return the results."""
    if not (run_directory / PENDING_RESULTS_FILENAME).is_file():
        return None
    delete_checkpoints(run_directory)
    (run_directory / PENDING_RESULTS_FILENAME).replace(run_directory / RESULTS_FILENAME)
    return read_results(run_directory)


def read_results(run_directory: Path) -> dict[str, Any]:
    """Return the contents of the results.json of a finished run.

    Raises:
        ValueError: If the file is missing, corrupt or of a newer format.
    """
    if not is_run_finished(run_directory):
        raise ValueError(f"{run_directory} is not a finished run (it has no {RESULTS_FILENAME})")
    return read_json(run_directory / RESULTS_FILENAME, FORMAT_VERSION)


def validate_run_directory(run_directory: Path, settings: dict[str, Any]) -> None:
    """Raise a `ValueError` unless `run_directory` is missing, is empty or contains a run with `settings`."""
    if (run_directory / SETTINGS_FILENAME).is_file():
        saved_settings = read_json(run_directory / SETTINGS_FILENAME, FORMAT_VERSION)["settings"]
        # The round trip converts tuples to lists, as saving did.
        differences = [
            f"{key} was {saved_settings.get(key)} and is now {value}"
            for key, value in json.loads(json.dumps(settings)).items()
            if _get_comparison_key(saved_settings.get(key)) != _get_comparison_key(value)
        ]
        if differences:
            raise ValueError(
                f"{run_directory} contains a run with different settings ({', '.join(differences)}); "
                "choose another --out"
            )
    elif run_directory.is_file() or (
        run_directory.exists() and any(not entry.name.startswith(".") for entry in run_directory.iterdir())
    ):
        raise ValueError(f"{run_directory} is neither empty nor a run directory; choose another --out")


@contextmanager
def lock_run_directory(run_directory: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Create `run_directory`, write `settings` to it, and hold an exclusive lock on it.

    The operating system releases the lock if the process is killed.

    Raises:
        ValueError: If another process holds the lock, or the directory contains a finished run or any other content
            than an unfinished run with `settings`.
    """
    with ExitStack() as exit_stack:
        if distributed.is_main():
            run_directory.mkdir(parents=True, exist_ok=True)
            try:
                exit_stack.enter_context(FileLock(run_directory / LOCK_FILENAME).acquire(blocking=False))
            except Timeout:
                raise ValueError(f"another process has locked {run_directory}") from None
            validate_run_directory(run_directory, settings)
            if is_run_finished(run_directory):
                raise ValueError(f"another process has finished the run in {run_directory}")
            for stale_file in run_directory.rglob(".*.partial"):
                stale_file.unlink()
            content = {"format_version": read_format_version(run_directory), "settings": settings}
            write_json(run_directory / SETTINGS_FILENAME, content)
        distributed.barrier()
        yield


def _get_comparison_key(setting: Any) -> Any:
    """Return the fingerprint of a setting that describes a directory, so that its name is ignored."""
    return setting.get("fingerprint", setting) if isinstance(setting, dict) else setting
