"""The generator of docs/compatibility.md. Run it with `python -m tests.compatibility.page`."""

import re
from pathlib import Path

import pytest

from tests.compatibility.benchmark_rows import BENCHMARK_ROWS
from tests.compatibility.evaluation_rows import LOGGER_ROWS, METRIC_ROWS
from tests.compatibility.plugin_rows import PLUGIN_ROWS
from tests.support import METHODS

PAGE_PATH = Path(__file__).parents[2] / "docs/compatibility.md"
SECTIONS = {"Plugins": PLUGIN_ROWS, "Metrics": METRIC_ROWS, "Loggers": LOGGER_ROWS, "Benchmarks": BENCHMARK_ROWS}
INTRODUCTION = """# Compatibility matrix

Each cell is a test in `tests/compatibility/`, which trains a tiny ordinary model for two stages. "yes" means that the
component has the stated effect. "rejected" means a `ValueError` before any training, with the stated reason.
`python -m tests.compatibility.page` generates this page from the rows of those tests.

- The ESN columns are for the default, fully frozen model. With `share_block=True`, `train_prompts="every"` or an
  unfrozen backbone, ESN accepts EWC, MAS, RWalk, LwF and Synaptic Intelligence.
- `MAC_metrics` counts only calls of `nn.Linear` and `nn.Conv2d` modules, so it misses most of the work of ESN.
- On a CPU, `SynapticIntelligencePlugin` has no effect on contiguous weights, with `Naive` too: its saved copies of them
  are views.
- Avalanche's own `WandBLogger` fails on current `wandb` with any strategy, `Naive` included.
"""


def get_rejection_message(row, method, strategies):
    with pytest.raises(ValueError, match="not support") as error:
        row.reject(method, strategies)
    return str(error.value)


def format_row(row):
    rejected_methods = [method for method in METHODS if method not in row.methods]
    reasons = dict.fromkeys(get_rejection_message(row, method, []).split(": ", 1)[1] for method in rejected_methods)
    cells = ["yes" if method in row.methods else "rejected" for method in METHODS]
    cells = [re.sub(r"^\w+", r"`\g<0>`", row.name), *cells, row.effect, "; ".join(reasons)]
    return f"| {' | '.join(cells)} |\n"


def render_page():
    header = "| component | ESN | ESNPlus | MUCLwF | MUCMAS | MUCPlus | tested effect | reason for rejection |\n"
    header += "| --- " * 8 + "|\n"
    tables = [f"\n## {title}\n\n{header}{''.join(map(format_row, rows))}" for title, rows in SECTIONS.items()]
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
