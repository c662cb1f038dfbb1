"""Avalanche's checkpoints and schedulers, and the default evaluator, with every strategy."""

import io
from copy import deepcopy

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream
from avalanche.checkpointing import save_checkpoint
from avalanche.training.plugins import LRSchedulerPlugin

from avalanche_esn_muc.training.metrics import create_default_evaluator
from tests.support import (
    METHODS,
    CallbackPlugin,
    assert_identical,
    load_images_and_labels,
    make_model,
    make_nc_benchmark,
    make_strategy,
    start_python,
    wait_for_output,
)

parametrize_method = pytest.mark.parametrize("method", METHODS)
METRIC_NAMES = [f"{name}/eval_phase/test_stream" for name in ("Final_Accuracy", "Final_Forgetting", "Stage_Accuracy")]


@parametrize_method
def test_default_evaluator_logs_interactively(method):
    benchmark, strategy = make_nc_benchmark(), make_strategy(method, evaluator=create_default_evaluator)
    output_stream = strategy.evaluator.loggers[0].file = io.StringIO()
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    assert all(name in output_stream.getvalue() for name in ["Top1_Acc_Epoch", "Top1_Acc_Stream", METRIC_NAMES[0]])


def make_scheduled_strategy(method):
    model = make_model(method)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = LRSchedulerPlugin(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    return make_strategy(method, model, optimizer=optimizer, plugins=[scheduler], evaluator=create_default_evaluator)


VARIANTS = {"default": make_strategy, "scheduler": make_scheduled_strategy}

RESUME_SCRIPT = """
import sys, torch
from avalanche.checkpointing import maybe_load_checkpoint
from tests.training.test_avalanche_integration import VARIANTS, METHODS, make_nc_benchmark
for method in METHODS:
    for variant, factory in VARIANTS.items():
        path = f"{sys.argv[1]}/{method}-{variant}"
        strategy, experience_count = maybe_load_checkpoint(factory(method), path)
        strategy.train(make_nc_benchmark().train_stream[experience_count:])
        torch.save([strategy.model.state_dict(), strategy.eval(make_nc_benchmark().test_stream)], f"{path}.result")
"""


def test_avalanche_checkpoint_resumes_in_new_process(tmp_path):
    benchmark, expected = make_nc_benchmark(), {}
    for method in METHODS:
        for variant, factory in VARIANTS.items():
            strategy, path = factory(method), tmp_path / f"{method}-{variant}"
            strategy.train(benchmark.train_stream[0])
            strategy.eval(benchmark.test_stream)
            save_checkpoint(strategy, path)
            strategy.train(benchmark.train_stream[1])
            expected[path] = strategy.model, strategy.eval(benchmark.test_stream)
    wait_for_output(start_python("-c", RESUME_SCRIPT, tmp_path))
    for path, (model, results) in expected.items():
        state, resumed = torch.load(f"{path}.result")
        assert_identical(state, model)
        assert [resumed[name] for name in METRIC_NAMES] == [results[name] for name in METRIC_NAMES]


IMPORT_SCRIPT = """
import avalanche.checkpointing, avalanche.training, avalanche.logging, copyreg, dill, sys, torch

def collect_attributes():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "avalanche"]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    owners = {id(each): vars(each) for each in modules + classes}
    owners |= {0: dill.Pickler.dispatch, 1: copyreg.dispatch_table}
    return {(owner, name): value for owner, names in owners.items() for name, value in names.items()}

import timm
before = collect_attributes()
from avalanche_esn_muc import *
after = collect_attributes()
print([key for key, value in before.items() if after[key] is not value])
print([key for key in after.keys() - before.keys() if key[0] in (0, 1)])
"""


def test_import_does_not_modify_avalanche():
    assert wait_for_output(start_python("-c", IMPORT_SCRIPT)).split() == ["[]", "[]"]


@parametrize_method
@pytest.mark.parametrize("maximize", [False, True])
def test_plateau_scheduler_follows_validation_loss(method, maximize):
    benchmark = benchmark_with_validation_stream(make_nc_benchmark(), 0.25, shuffle=True, seed=0)
    images, labels = load_images_and_labels(benchmark.valid_stream[0])
    model, losses, lr_factors = make_model(method), [], []
    learning_rate = 0.01 if method.startswith("esn") else 0.3
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, maximize=maximize)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0, factor=0.5)

    def record_epoch(strategy):
        lr_factors.append(optimizer.param_groups[0]["lr"] / learning_rate)
        losses.append(torch.nn.functional.cross_entropy(deepcopy(model).eval()(images), labels).item())

    plugins = [
        CallbackPlugin(after_training_epoch=record_epoch),
        LRSchedulerPlugin(scheduler, reset_lr=False, metric="val_loss"),
    ]
    # Without the anchor, the training loss is the cross-entropy, so gradient ascent raises the validation loss.
    options = {"train_mb_size": 24} | ({"anchor_weight": 0} if method.startswith("esn") else {})
    strategy = make_strategy(
        method, model, optimizer=optimizer, plugins=plugins, eval_every=1, train_epochs=4, **options
    )
    results = strategy.train(benchmark.train_stream[0], eval_streams=[benchmark.valid_stream[0]])

    assert losses == sorted(set(losses), reverse=not maximize)
    assert lr_factors == ([1, 1, 0.5, 0.25] if maximize else [1, 1, 1, 1])
    expected_accuracy = (model.eval()(images).argmax(dim=1) == labels).double().mean()
    assert results["Final_Accuracy/eval_phase/valid_stream"] == pytest.approx(expected_accuracy)
