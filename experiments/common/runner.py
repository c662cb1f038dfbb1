"""Execution of runs: resolving their datasets and directories, and saving their result files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from avalanche_esn_muc.runs.config import DATASET_NAMES, OOD_DATASET_NAMES, RunConfig
from experiments.common import pacs, smoke
from experiments.common.estimate import estimate_seconds, format_duration
from experiments.common.protocols import Run
from experiments.common.results import ResultStore


@dataclass(frozen=True)
class ExperimentRunner:
    """Executes runs at one size."""

    root_directory: Path
    """Contains the run directories and their cache."""
    size: str
    store: ResultStore
    dataset_directories: dict[str, Path] = field(default_factory=dict)
    """Keyed by dataset name. Other datasets are downloaded."""

    @property
    def is_smoke_test(self) -> bool:
        return self.size == "smoke"

    @property
    def cache_directory(self) -> Path:
        return self.root_directory / "cache"

    def get_config(self, run: Run, seed: int) -> RunConfig:
        """Return the config of `run`, or raise `ValueError` if one of its datasets has no source."""
        fields, directories = run.get_fields(self.size) | {"seed": seed}, self.dataset_directories
        if self.is_smoke_test:
            fields, directories = smoke.shrink_fields(fields, self.root_directory / "smoke")
        for key in fields.keys() & {"data", "ood"}:
            fields[key] = self._locate_dataset(fields[key], directories)
        return RunConfig(**fields)

    def _locate_dataset(self, name: str, directories: dict[str, Path]) -> Path:
        if name in pacs.STREAM_NAMES:
            pacs_directory = self._locate_dataset("pacs", directories)
            return pacs.create_stream_directory(pacs_directory, name, self.root_directory / self.size)
        if name not in (*directories, *DATASET_NAMES, *OOD_DATASET_NAMES):
            raise ValueError(f"dataset {name!r} has no download; pass --data {name}=DIRECTORY")
        return directories.get(name, Path(name))

    def get_run_directory(self, run: Run, config: RunConfig) -> Path:
        name = smoke.get_directory_name(run, config) if self.is_smoke_test else f"{run.directory_name}.{config.seed}"
        return self.root_directory / self.size / name

    def has_result(self, run: Run, seed: int) -> bool:
        return self.store.get_path(run, self.size, seed).exists()

    def execute_run(self, run: Run, config: RunConfig) -> None:
        """Start or resume `run`, and save its result file."""
        result = run.execute(config, self.get_run_directory(run, config), self.cache_directory)
        self.store.save(run, self.size, config.seed, result)

    def execute_missing_runs(self, runs: Sequence[Run], seed_count: int) -> list[str]:
        """Execute the runs that have no result file. Return an error message for each run that could not start."""
        requested_runs = {(run.name, seed): run for seed in range(seed_count) for run in runs}
        errors, pending_runs = [], []
        for (_, seed), run in requested_runs.items():
            if self.has_result(run, seed):
                continue
            try:
                config = self.get_config(run, seed)
                pending_runs.append((run, config, 0.0 if self.is_smoke_test else estimate_seconds(run, config)))
            except ValueError as error:
                errors.append(f"{run.name}: {error}")
        if pending_runs and not self.is_smoke_test:
            total = format_duration(sum(seconds for *_, seconds in pending_runs))
            print(f"Pending runs: {len(pending_runs)}, {total} on this machine, without cached work.", flush=True)
        for run, config, seconds in pending_runs:
            if not self.is_smoke_test:
                print(f"{run.name}, seed {config.seed}: {format_duration(seconds)}", flush=True)
            self.execute_run(run, config)
        return sorted(set(errors))
