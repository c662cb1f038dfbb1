"""Every classification metric of `avalanche.evaluation.metrics`, and every logger."""

import csv
import io
import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import dill
import pytest
import torch
from avalanche import logging
from avalanche.evaluation import metrics
from avalanche.training.plugins import EvaluationPlugin
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

from avalanche_esn_muc import incremental_metrics
from tests.compatibility.rows import Row, make_stock_strategy
from tests.support import METHODS, load_images_and_labels, make_nc_benchmark, start_python, wait_for_output

STREAM = "eval_phase/test_stream"
SCALAR_NAMES = [f"{name}/{STREAM}" for name in ("Final_Accuracy", "Final_Forgetting", "Stage_Accuracy")]


def create_stock_metrics(directory):
    granularity = {"minibatch": True, "epoch": True, "experience": True, "stream": True}
    return [
        metrics.accuracy_metrics(**granularity),
        metrics.accuracy_matrix_metrics(),
        metrics.amca_metrics(),
        metrics.class_accuracy_metrics(**granularity),
        metrics.topk_acc_metrics(top_k=3, **granularity),
        metrics.loss_metrics(**granularity),
        metrics.forgetting_metrics(experience=True, stream=True),
        metrics.bwt_metrics(experience=True, stream=True),
        metrics.confusion_matrix_metrics(num_classes=4, save_image=False, stream=True),
        metrics.CumulativeAccuracyPluginMetric(),
        metrics.CumulativeForgettingPluginMetric(),
        metrics.mean_scores_metrics(image_creator=None),
        metrics.labels_repartition_metrics(image_creator=None, on_eval=True),
        metrics.images_samples_metrics(n_rows=1, n_cols=2),
        metrics.WeightCheckpoint(),
        metrics.MAC_metrics(minibatch=True, epoch=True, experience=True),
        metrics.timing_metrics(**granularity),
        metrics.cpu_usage_metrics(stream=True),
        metrics.ram_usage_metrics(every=0.01, stream=True),
        metrics.disk_usage_metrics(paths_to_monitor=directory, stream=True),
        metrics.gpu_usage_metrics(0, every=0.01, stream=True),
    ]


def run_standard_loop(method, evaluator, first_step=0):
    """Evaluate on the whole test stream after each experience. Return the strategy and the last results."""
    benchmark, strategy = make_nc_benchmark(), make_stock_strategy(method, evaluator=evaluator)
    strategy.clock.train_iterations = first_step
    for experience in benchmark.train_stream:
        strategy.train(experience, eval_streams=[benchmark.test_stream])
        results = strategy.eval(benchmark.test_stream)
    return strategy, results


@cache
def run_with_all_metrics(method):
    """Run once with all metrics and file loggers, and compute the expected values from the final model."""
    text, console = io.StringIO(), logging.InteractiveLogger()
    console.file = io.StringIO()
    with TemporaryDirectory() as directory:
        csv_logger, board = logging.CSVLogger(f"{directory}/csv"), logging.TensorboardLogger(f"{directory}/board")
        loggers = [logging.TextLogger(text), console, csv_logger, board]
        evaluator = EvaluationPlugin(*create_stock_metrics(directory), incremental_metrics(), loggers=loggers)
        strategy, results = run_standard_loop(method, evaluator)
        csv_logger.close()
        board.writer.close()
        csv_rows = list(csv.DictReader(Path(directory, "csv/eval_results.csv").read_text().splitlines()))
        events = EventAccumulator(f"{directory}/board").Reload()
    images, labels = map(torch.cat, zip(*map(load_images_and_labels, make_nc_benchmark().test_stream), strict=True))
    scores, matrix = strategy.model.eval()(images).detach(), results[f"Accuracy_Matrix/{STREAM}"]
    return SimpleNamespace(
        results=results,
        model=strategy.model,
        scores=scores,
        labels=labels,
        is_correct=(scores.argmax(dim=1) == labels).double(),
        matrix=matrix,
        forgetting=float(matrix[0, 0] - matrix[1, 0]),
        text=text.getvalue(),
        console=console.file.getvalue(),
        csv_rows=csv_rows,
        events=events,
    )


def find_value(results, prefix):
    return [value for name, value in results.items() if name.startswith(prefix)][-1]


def make_value_row(name, prefix, compute_expected):
    def check(method):
        run = run_with_all_metrics(method)
        actual, expected = (torch.as_tensor(each) for each in (find_value(run.results, prefix), compute_expected(run)))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_dtype=False)

    return Row(name, "equals a direct calculation", check)


def make_predicate_row(name, effect, predicate, **options):
    def check(method):
        assert predicate(run_with_all_metrics(method))

    return Row(name, effect, check, **options)


def make_resource_row(name, prefix):
    return make_predicate_row(name, "emits a positive value", lambda run: find_value(run.results, prefix) > 0)


def check_forward_transfer(method):
    evaluator = EvaluationPlugin(metrics.forward_transfer_metrics(experience=True), loggers=[])
    benchmark, strategy = make_nc_benchmark(), make_stock_strategy(method, evaluator=evaluator, eval_every=0)
    strategy.train(benchmark.train_stream[0], eval_streams=[benchmark.test_stream])
    # No head predicts the classes of the second experience, before or after the first.
    assert find_value(evaluator.get_all_metrics(), "ExperienceForwardTransfer")[1][-1] == 0


def has_final_weights(run):
    saved_model = torch.load(io.BytesIO(find_value(run.results, "WeightCheckpoint")), pickle_module=dill)
    return all(value.equal(saved_model.state_dict()[name]) for name, value in run.model.state_dict().items())


METRIC_ROWS = [
    make_value_row("accuracy_metrics", "Top1_Acc_Stream", lambda run: run.is_correct.mean()),
    make_value_row("accuracy_matrix_metrics", "EvalStream/Acc_Matrix", lambda run: run.matrix),
    make_value_row("amca_metrics", "Top1_AMCA_Stream", lambda run: run.matrix.mean()),
    make_value_row(
        "class_accuracy_metrics",
        f"Top1_ClassAcc_Stream/{STREAM}/Task000/3",
        lambda run: run.is_correct[run.labels == 3].mean(),
    ),
    make_value_row(
        "topk_acc_metrics",
        "Topk_3_Acc_Stream",
        lambda run: (run.scores.topk(3).indices == run.labels[:, None]).sum() / len(run.labels),
    ),
    make_value_row("loss_metrics", "Loss_Stream", lambda run: F.cross_entropy(run.scores, run.labels)),
    make_value_row("forgetting_metrics", "StreamForgetting", lambda run: run.forgetting),
    make_value_row("bwt_metrics", "StreamBWT", lambda run: -run.forgetting),
    Row("forward_transfer_metrics", "is 0 for unlearned classes", check_forward_transfer),
    make_value_row(
        "confusion_matrix_metrics",
        "ConfusionMatrix_Stream",
        lambda run: torch.bincount(4 * run.labels + run.scores.argmax(dim=1), minlength=16).view(4, 4),
    ),
    make_value_row("CumulativeAccuracyPluginMetric", "CumulativeAccuracy", lambda run: run.is_correct.mean()),
    make_value_row(
        "CumulativeForgettingPluginMetric",
        f"CumulativeForgetting/{STREAM}/Exp000",
        lambda run: run.matrix[0, 0] - (run.scores[:, :2].argmax(dim=1) == run.labels)[run.labels < 2].double().mean(),
    ),
    make_value_row(
        "mean_scores_metrics",
        f"MeanScores/{STREAM}/new_classes",
        lambda run: run.scores.gather(1, run.labels[:, None])[run.labels >= 2].mean(),
    ),
    make_predicate_row(
        "labels_repartition_metrics",
        "counts the images of each class",
        lambda run: find_value(run.results, f"Repartition/{STREAM}")[3][-1] == 12,
    ),
    make_predicate_row(
        "images_samples_metrics",
        "emits a grid of images",
        lambda run: find_value(run.results, "images").image.shape[0] == 3,
    ),
    make_predicate_row("WeightCheckpoint", "holds the final weights", has_final_weights),
    make_resource_row("MAC_metrics", "MAC_Exp"),
    make_resource_row("timing_metrics", "Time_Stream"),
    make_resource_row("cpu_usage_metrics", "CPUUsage_Stream"),
    make_resource_row("ram_usage_metrics", "MaxRAMUsage_Stream"),
    make_resource_row("disk_usage_metrics", "DiskUsage_Stream"),
    make_predicate_row(
        "gpu_usage_metrics", "emits a value (0 without a GPU)", lambda run: find_value(run.results, "MaxGPU") >= 0
    ),
]

WANDB_SCRIPT = """
import json, os, sys
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update({f"WANDB_{name}DIR": sys.argv[1] for name in ("", "CONFIG_", "CACHE_", "DATA_")})
import wandb
from avalanche_esn_muc import WandBLogger
from tests.compatibility.evaluation_rows import *
logger, pairs = WandBLogger(dir=sys.argv[1]), {}
for method in METHODS:
    stock_metrics = metrics.accuracy_metrics(stream=True), metrics.confusion_matrix_metrics(4, wandb=True, stream=True)
    evaluator = EvaluationPlugin(*stock_metrics, incremental_metrics(), loggers=[logger])
    # W&B drops the values of a step before the current one, so each strategy continues the clock of the run.
    results = run_standard_loop(method, evaluator, wandb.run.step)[1]
    wandb.log({}, commit=True)
    pairs[method] = [[wandb.run.summary[name], results[name]] for name in SCALAR_NAMES]
wandb.finish()
Path(sys.argv[1], "pairs.json").write_text(json.dumps(pairs))
"""


@cache
def run_with_wandb():
    """Return the logged and the returned value of each scalar, by method. W&B needs a process of its own."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        wait_for_output(start_python("-c", WANDB_SCRIPT, directory))
        pairs = json.loads(Path(directory, "pairs.json").read_text())
    assert list(pairs) == METHODS
    return pairs


def check_wandb(method):
    assert [logged == returned for logged, returned in run_with_wandb()[method]] == [True] * len(SCALAR_NAMES)


def has_csv_accuracies(run):
    return [float(row["eval_accuracy"]) for row in run.csv_rows] == pytest.approx(run.matrix.flatten(), abs=1e-4)


def has_tensorboard_scalars(run):
    expected = [run.results[name] for name in SCALAR_NAMES]
    return [run.events.Scalars(name)[-1].value for name in SCALAR_NAMES] == pytest.approx(expected)


LOGGER_ROWS = [
    make_predicate_row("TextLogger", "writes the metrics", lambda run: all(name in run.text for name in SCALAR_NAMES)),
    make_predicate_row(
        "InteractiveLogger", "prints the metrics", lambda run: all(name in run.console for name in SCALAR_NAMES)
    ),
    make_predicate_row("CSVLogger", "writes each accuracy", has_csv_accuracies),
    make_predicate_row("TensorboardLogger", "records the returned values", has_tensorboard_scalars),
    Row("WandBLogger (this library's subclass)", "records the returned values offline", check_wandb),
]
