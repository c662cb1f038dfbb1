"""Time one prediction with an exported model and with `esn-muc predict`, then update the result file and the docs.

    python -m benchmarks.export CIFAR100_DIRECTORY

Run it on an idle machine. Both run on the CPU, each trial in a new process, and the files are in the page cache.
"""

import argparse
import csv
import json
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from avalanche_esn_muc import export_model, load_model
from avalanche_esn_muc.data.images import find_images
from avalanche_esn_muc.evaluation.prediction import predict_files
from avalanche_esn_muc.runs import environment
from avalanche_esn_muc.utils.files import write_json
from benchmarks.page import ROOT, format_duration
from benchmarks.workload import Workload, measure_interleaved
from experiments.common.pages import format_markdown_table, replace_blocks

RESULT_PATH, PAGE_PATH = ROOT / "benchmarks/results/export.json", ROOT / "docs/export.md"
EXAMPLE_PATH = ROOT / "examples/onnx/predict.py"
TRAIN_OPTIONS = {
    "method": "esn-plus",
    "backbone": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "experiences": 2,
    "epochs": 1,
    "seed": 0,
}
SUBSET = {"class_count": 10, "train_per_class": 10, "test_per_class": 1}
PROCESS_ROUND_COUNT, LATENCY_ROUND_COUNT = 3, 20
LABELS = {"onnx": "ONNX Runtime", "predict": "`esn-muc predict`"}


def run_python(*arguments: object) -> str:
    """Run Python with `arguments` in a new process, and return its standard output."""
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def measure_export(workload: Workload) -> dict[str, Any]:
    """Train and export a model, and return the minimum durations in seconds and the predictions for one image."""
    data_directory, run_directory = workload.create_subset(**SUBSET), workload.create_directory()
    options = TRAIN_OPTIONS | {"data": data_directory, "out": run_directory}
    run_python("-m", "avalanche_esn_muc", "train", *(f"--{name}={value}" for name, value in options.items()))
    onnx_path, image_path = workload.create_directory() / "model.onnx", find_images(data_directory / "test")[0]
    export_model(run_directory, onnx_path)
    commands = {
        "onnx": [EXAMPLE_PATH, onnx_path, image_path],
        "predict": ["-m", "avalanche_esn_muc", "predict", run_directory, image_path, "--device=cpu"],
    }
    rows = {
        "onnx": json.loads(run_python(*commands["onnx"])),
        "predict": next(csv.DictReader(run_python(*commands["predict"]).splitlines())),
    }
    processes = {name: partial(run_python, *arguments) for name, arguments in commands.items()}
    total_seconds = measure_interleaved(processes, PROCESS_ROUND_COUNT)
    classifier, model = runpy.run_path(str(EXAMPLE_PATH))["Classifier"](str(onnx_path)), load_model(run_directory)
    calls = {
        "onnx": partial(classifier.predict, [str(image_path)]),
        "predict": lambda: list(predict_files(model, [image_path], torch.device("cpu"), [])),
    }
    # Not interleaved: the idle threads of one runtime keep spinning, which would slow the other.
    latency_seconds = {name: measure_interleaved({name: calls[name]}, LATENCY_ROUND_COUNT)[name] for name in calls}
    return {
        "total_seconds": total_seconds,
        "latency_seconds": latency_seconds,
        "predictions": {name: [row["label"], float(row["confidence"])] for name, row in rows.items()},
        "file_bytes": onnx_path.stat().st_size,
    }


def format_block(result: dict[str, Any]) -> str:
    """Return the generated block of docs/export.md."""
    rows = []
    for name, label in LABELS.items():
        total, latency = result["total_seconds"][name], result["latency_seconds"][name]
        rows.append([label, *map(format_duration, (total - latency, latency, total))])
    machine = "Measured on {cpu}, {cores} cores, with onnxruntime {onnxruntime} and torch {torch} in {precision}."
    return (
        format_markdown_table(["program", "start-up", "latency of one image", "whole process"], rows)
        + f"\n{machine.format(**result['hardware'], **result['versions'])}\n"
        + f"The ONNX file has {result['file_bytes'] / 1e6:.0f} MB.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="CIFAR-100 as {train,test}/<class>/<image>")
    data_directory = parser.parse_args().data.absolute()
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        workload = Workload(data_directory=data_directory, temporary_directory=directory, cache_directory=directory)
        result = measure_export(workload) | {
            "data": {"name": data_directory.name, **SUBSET},
            "settings": TRAIN_OPTIONS,
            "hardware": environment.describe_hardware(torch.device("cpu"), "auto"),
            "versions": environment.get_versions() | {"onnxruntime": version("onnxruntime")},
        }
    write_json(RESULT_PATH, result)
    blocks = {"latency": format_block(result)}
    PAGE_PATH.write_text(replace_blocks(PAGE_PATH.read_text(encoding="utf-8"), blocks), encoding="utf-8")
    print(blocks["latency"])


if __name__ == "__main__":
    main()
