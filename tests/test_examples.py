"""The scripts in examples/ run as written, and show the effect that they describe."""

import runpy
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
# Each script prints one value for its baseline, and one for its subject.
EXPECTATIONS = {
    "swap_strategy.py": lambda naive, muc_plus: naive < 0.4 and muc_plus > 0.8,
    "combine_with_ewc.py": lambda drift, ewc_drift: ewc_drift < 0.8 * drift,
    "task_incremental.py": lambda agnostic, task_aware: agnostic < 0.7 and task_aware > 0.85,
}


@pytest.mark.parametrize("name", EXPECTATIONS)
def test_example_shows_its_effect(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    runpy.run_path(str(EXAMPLES_DIRECTORY / name))
    values = [float(line.rpartition(": ")[2]) for line in capsys.readouterr().out.splitlines()]
    assert EXPECTATIONS[name](*values), values
