"""The weighting of the LwF loss, and MUC with stock replay."""

import math

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import GEMPlugin, LwFPlugin, ReplayPlugin
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from avalanche_esn_muc import MUCLwF, MUCModel, SideLwFPlugin
from avalanche_esn_muc.muc.losses import adjust_replay_logits
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from tests.support import CallbackPlugin, assert_identical, make_nc_benchmark, train_strategy


def test_replay_offset_is_log_ratio_of_class_frequencies():
    logits, labels = torch.randn(8, 5), torch.tensor([1, 4, 1, 4, 4, 1, 0, 2])
    offset = math.log((6 / 2) / (2 / 3))
    expected = logits + torch.tensor([0, offset, 0, 0, offset])
    torch.testing.assert_close(adjust_replay_logits(logits, labels, torch.tensor([1, 4]), 3), expected)


@pytest.mark.parametrize(("alpha", "expected"), [(3.0, [0, 3, 3]), ([9, 0.5, 2], [0, 0.5, 2])])
def test_alpha_weights_distillation_loss_as_in_avalanche(alpha, expected, monkeypatch):
    monkeypatch.setattr(SideLwFPlugin, "compute_distillation_loss", lambda *_: torch.tensor(1.0))
    differences = []
    recorder = CallbackPlugin(before_backward=lambda s: differences.append((s.loss - s.criterion()).item()))
    options = {"alpha": alpha, "plugins": [recorder], "train_epochs": 1, "train_mb_size": 24}
    train_strategy("muc-lwf", make_nc_benchmark(6, 3), **options)
    assert differences == pytest.approx(expected, abs=1e-5)


def test_plugin_that_calls_model_before_forward_does_not_change_distillation():
    def call_model(strategy):
        with torch.no_grad():
            strategy.model.eval()(strategy.mb_x + 1)
        strategy.model.train()

    strategy = train_strategy("muc-lwf", plugins=[CallbackPlugin(before_forward=call_model)])
    assert_identical(strategy.model, train_strategy("muc-lwf").model)


def train_on_digits(strategy_class, plugins):
    """Return the final accuracy of a stock script on five tasks of digits."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    splits = [TensorDataset(images[rows].float() / 16, labels[rows]) for rows in (slice(600), slice(1400, None))]
    benchmark = nc_benchmark(*splits, 5, task_labels=False, shuffle=False)
    torch.manual_seed(0)
    model = SimpleMLP(10, 64, 128)
    strategy = strategy_class(
        model=model if strategy_class is Naive else MUCModel(model, side_classifiers=0, precision="float32"),
        optimizer=torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
        plugins=plugins,
        evaluator=create_silent_evaluator,
        **{"train_epochs": 5, "train_mb_size": 32, "eval_mb_size": 128, "device": "cpu"},
    )
    strategy.train(benchmark.train_stream)
    return strategy.eval(benchmark.test_stream)["Final_Accuracy/eval_phase/test_stream"]


def test_replay_on_digits_is_at_least_as_accurate_as_naive_with_lwf():
    naive_accuracy = train_on_digits(Naive, [LwFPlugin(), ReplayPlugin(100)])
    assert train_on_digits(MUCLwF, [ReplayPlugin(100)]) >= naive_accuracy > 0.4


def test_gem_on_digits_raises_accuracy():
    assert train_on_digits(MUCLwF, [GEMPlugin(32, 0.5)]) > train_on_digits(MUCLwF, []) + 0.1
