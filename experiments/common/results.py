"""Result files, named NAME.SIZE.SEED.json. Each is the results.json of a run, or the output of an analysis."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from avalanche_esn_muc.utils.files import write_atomically
from experiments.common.protocols import SIZES, Result, Run
from experiments.common.status import format_status

COMMITTED_DIRECTORY = Path(__file__).parent.parent / "results"
OTHER_SIZE, NOT_RUN, NOT_IMPLEMENTED = "measured only at another size", "not run", "not implemented"
UNMEASURED_STATUSES = (OTHER_SIZE, NOT_RUN, NOT_IMPLEMENTED)


@dataclass(frozen=True)
class ResultStore:
    """A directory of result files."""

    directory: Path = COMMITTED_DIRECTORY
    sizes: tuple[str, ...] = SIZES
    """A run's results are read at the first of these sizes that has any."""

    def get_path(self, run: Run, size: str, seed: int) -> Path:
        return self.directory / f"{run.name}.{size}.{seed}.json"

    def save(self, run: Run, size: str, seed: int, result: Result) -> None:
        """Write `result` with one line per key, which keeps the file and its diffs small."""
        lines = (f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in result.items())
        write_atomically(self.get_path(run, size, seed), ("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def get_size(self, run: Run) -> str | None:
        """Return the first of `sizes` at which `run` has a result file."""
        return next((size for size in self.sizes if any(self.directory.glob(f"{run.name}.{size}.*.json"))), None)

    def restrict_to_size(self, size: str) -> ResultStore:
        """Return a store that reads only `size`. Only results of the same size are comparable."""
        return replace(self, sizes=(size,))

    def load(self, run: Run | None) -> list[Result]:
        """Return one result per seed."""
        paths = sorted(self.directory.glob(f"{run.name}.{self.get_size(run)}.*.json")) if run else []
        return [json.loads(path.read_text()) for path in paths]

    def get_status(self, run: Run | None) -> str:
        """Describe how the results of `run` deviate from the paper's protocol, and their number of seeds."""
        if run is None:
            return NOT_IMPLEMENTED
        if not (results := self.load(run)):
            return NOT_RUN
        return format_status(self.get_size(run), [(run, results)])


def compute_accuracy_curve(result: Result) -> list[float]:
    """Return, for each stage, the mean accuracy on the stages trained up to it."""
    return [sum(row[:count]) / len(row[:count]) for count, row in enumerate(result["accuracy_matrix"], 1)]
