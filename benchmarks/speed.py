"""Measure every code path and its baseline, then update the device's result file and the tables in the docs.

    python -m benchmarks.speed CIFAR100_DIRECTORY --cache DIRECTORY [--only PATH...]

Run it on an idle machine. The implementations are interleaved, each trial in a new process.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from typing import Any, NamedTuple

import torch

from avalanche_esn_muc.runs import environment
from avalanche_esn_muc.utils.device import choose_device
from avalanche_esn_muc.utils.files import write_json
from benchmarks import esn, growth, muc, page
from benchmarks.workload import Metrics, Workload

SEED = 0
WITH_BASELINE = ("ours", "baseline")

type TrialRunner = Callable[[str, Workload, str], tuple[Metrics, int]]


class Measurement(NamedTuple):
    """How one code path is measured."""

    measure: Callable[[Workload, str], Metrics]
    implementations: tuple[str, ...] = ("ours",)
    """Each runs in a separate process. A short measurement times its baseline in the same process instead."""
    round_count: int = 1


MEASUREMENTS = {
    "stream": Measurement(esn.measure_stream, ("ours", "uncached", "baseline")),
    "command-line": Measurement(esn.measure_command_line, WITH_BASELINE),
    "plus": Measurement(esn.measure_esn_plus, WITH_BASELINE),
    "warm-cache": Measurement(esn.measure_warm_cache, ("fill", "ours")),
    "encoding": Measurement(esn.measure_encoding),
    "head-step": Measurement(partial(esn.measure_head_step, token_count=None)),
    "head-step-24": Measurement(partial(esn.measure_head_step, token_count=24)),
    **{
        f"prediction-{stage_count}-{batch_size}": Measurement(
            partial(esn.measure_prediction, stage_count=stage_count, batch_size=batch_size)
        )
        for stage_count in (10, 100)
        for batch_size in (1, 128)
    },
    "temperature-search": Measurement(esn.measure_temperature_search),
    "lwf-epoch": Measurement(partial(muc.measure_epoch, method="lwf"), WITH_BASELINE, 2),
    "mas-epoch": Measurement(partial(muc.measure_epoch, method="mas"), WITH_BASELINE, 2),
    "second-phase": Measurement(muc.measure_second_phase, WITH_BASELINE),
    "importance": Measurement(muc.measure_importance, WITH_BASELINE),
    "esn-growth": Measurement(partial(growth.measure_growth, method="esn"), tuple(growth.SIZES)),
    "muc-growth": Measurement(partial(growth.measure_growth, method="muc"), tuple(growth.SIZES)),
}


def run_trial(name: str, workload: Workload, implementation: str) -> tuple[Metrics, int]:
    """Return the metrics of one trial, and the peak memory in bytes of this process or of the command that it ran."""
    torch.manual_seed(SEED)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        metrics = MEASUREMENTS[name].measure(workload, implementation)
    child_peak_bytes = getrusage(RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return metrics, child_peak_bytes if name == "command-line" else environment.get_peak_memory_bytes()


def run_trial_in_subprocess(name: str, workload: Workload, implementation: str) -> tuple[Metrics, int]:
    """Isolate `run_trial`: peak memory never decreases, and allocator settings must not affect the baselines."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.esn", "benchmarks.muc"])
    with context.Pool(1) as pool:
        return pool.apply(run_trial, (name, workload, implementation))


def run_measurement(name: str, workload: Workload, run: TrialRunner = run_trial_in_subprocess) -> dict[str, Any]:
    """Return the result file's entry for `MEASUREMENTS[name]`, with each metric's minimum over the rounds."""
    metrics: Metrics = {}
    peak_memory_bytes = {}
    for implementation in MEASUREMENTS[name].implementations * MEASUREMENTS[name].round_count:
        trial_metrics, peak_memory_bytes[implementation] = run(name, workload, implementation)
        metrics |= {key: min(value, metrics.get(key, value)) for key, value in trial_metrics.items()}
    ratio = metrics["baseline"] / metrics["ours"] if "baseline" in metrics else None
    return {"figures": metrics, "ratio": ratio, "peak_memory_bytes": peak_memory_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="CIFAR-100 as {train,test}/<class>/<image>")
    parser.add_argument("--cache", type=Path, default=Path("runs/cache"), help="token cache; filled if incomplete")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, metavar="PATH", help=", ".join(MEASUREMENTS))
    options = parser.parse_args()
    result_path = page.get_result_path(choose_device().type)
    result = {
        "hardware": environment.describe_hardware(choose_device(), "auto"),
        "versions": environment.get_versions(),
    }
    result |= {"data": options.data.name, "seed": SEED, "paths": {}}
    if options.only and result_path.exists():
        saved_result = json.loads(result_path.read_text())
        if saved_result["hardware"] != result["hardware"]:
            parser.error(f"{result_path} was measured on different hardware; omit --only to measure all paths")
        result["paths"] = saved_result["paths"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload = Workload(
            data_directory=options.data.absolute(),
            temporary_directory=Path(temporary_directory),
            cache_directory=options.cache.absolute(),
        )
        for name in options.only or MEASUREMENTS:
            result["paths"][name] = run_measurement(name, workload)
            print(name, result["paths"][name], flush=True)
            write_json(result_path, result)
    if result["paths"].keys() == MEASUREMENTS.keys():
        page.main()


if __name__ == "__main__":
    main()
