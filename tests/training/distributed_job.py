"""The script that each rank of test_distributed.py runs: `distributed_job.py DIRECTORY BACKBONE`."""

import os
import sys
from pathlib import Path

import torch
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.logging import TextLogger
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin

from avalanche_esn_muc import incremental_metrics
from avalanche_esn_muc.cli import main
from tests.support import METHODS, make_benchmark, make_model, make_strategy

VARIANTS = {"replay": "muc-lwf", "adapters": "esn-plus"}


def make_uneven_benchmark():
    """Create stages of 21 images, which give two ranks unequal shards. The last test batch has one image."""
    return make_benchmark([[0, 1, 2], [3, 4, 5]], per_class=7), {"train_mb_size": 6, "eval_mb_size": 10}


def make_evaluator(file):
    granularity = {"epoch": True, "experience": True, "stream": True}
    metrics = accuracy_metrics(**granularity), loss_metrics(**granularity), incremental_metrics()
    return EvaluationPlugin(*metrics, loggers=TextLogger(file))


def run_job(directory, backbone, rank):
    benchmark, options = make_uneven_benchmark()
    for name in [*METHODS, *VARIANTS]:
        method, encoded = VARIANTS.get(name, name), []
        model = make_model(method, adapters=True) if name == "adapters" else make_model(method)
        next(model.parameters()).data += rank
        if method.startswith("esn"):
            model.encoder.register_forward_hook(lambda _, __, tokens, sizes=encoded: sizes.append(len(tokens)))
        with (directory / f"{name}-{rank}.log").open("w") as log:
            plugins = [ReplayPlugin(6)] if name == "replay" else []
            strategy = make_strategy(
                method, model, evaluator=make_evaluator(log), plugins=plugins, seed=rank, **options
            )
            strategy.train(benchmark.train_stream[0])
            earlier = strategy.get_plugin_states().get("importance", {})
            strategy.train(benchmark.train_stream[1])
            metrics = strategy.eval(benchmark.test_stream)
        importance = strategy.get_plugin_states().get("importance", {})
        result = {"state": model.state_dict(), "importance": importance, "metrics": metrics}
        torch.save(result | {"encoded": sum(encoded), "earlier importance": earlier}, directory / f"{name}-{rank}.pt")
    arguments = "--data", directory / "photos", "--out", directory / "run", "--backbone", backbone, "--experiences", 2
    return main(["train", "--method", "esn", *map(str, arguments)])


if __name__ == "__main__":
    sys.exit(run_job(Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])))
