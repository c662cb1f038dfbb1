"""The details of the ESN authors' code."""

import math

import pytest
import torch

from experiments.common.authors_recipe import use_authors_details
from tests.support import CallbackPlugin, make_model, train_strategy


def test_learning_rate_steps_once_per_epoch():
    learning_rates = []
    plugin = CallbackPlugin(
        before_update=lambda strategy: learning_rates.append(strategy.optimizer.param_groups[0]["lr"])
    )
    with use_authors_details(3):
        train_strategy("esn", train_epochs=3, train_mb_size=12, plugins=[plugin])
    expected = [0.01 * (1 + math.cos(math.pi * epoch / 3)) / 2 for epoch in (0, 0, 1, 1, 2, 2)]
    assert learning_rates == pytest.approx(2 * expected)


def test_head_initialization_and_tie_rule():
    model = make_model("esn")
    with use_authors_details(1):
        for class_ids in ([0, 1], [2, 3], [4, 5]):
            model.add_head(class_ids)
        model.stages[1].temperature.fill_(0.001)
        model.stages[2].temperature.fill_(1)
        # The low temperature selects the highest logit, in stage 2, and the high one selects stage 1.
        assert model.select_stage(torch.tensor([[[0, 0], [5, 5], [5.1, 0]]])).tolist() == [1]
    head = model.stages[0]
    assert head.q.weight.std().item() == pytest.approx(0.02, rel=0.15)
    assert not head.q.bias.any() and head.norm1.eps == 1e-5
