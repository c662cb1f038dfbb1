"""The row type of the compatibility matrix, and the strategies that the rows run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from avalanche.training import Naive
from torch import nn

from avalanche_esn_muc.training.metrics import create_silent_evaluator
from tests.support import METHODS, make_strategy, make_tiny_vit

MUC_METHODS = ("muc-lwf", "muc-mas", "muc-plus")
LEARNING_RATE = 0.1


@dataclass(frozen=True)
class Row:
    """One Avalanche component.

    Attributes:
        name: Starts with the component's name in Avalanche.
        effect: What `check` asserts.
        check: Takes a method name, trains with the component, and asserts its effect.
        methods: The methods that support the component.
        reject: Takes a method name and a list. It appends any strategy that it creates, and raises `ValueError`.
        naive_failure: How the component fails with `Naive`, in which case `reproduce_failure` must raise.
    """

    name: str
    effect: str = ""
    check: Callable | None = None
    methods: tuple = tuple(METHODS)
    reject: Callable | None = None
    naive_failure: str = ""
    reproduce_failure: Callable | None = None


def make_classifier():
    return nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.Tanh(), nn.Flatten(), nn.Linear(32, 6))


def make_stock_strategy(method, create_plugins=lambda model, optimizer: [], **options):
    """Create a strategy as a stock script does: from an ordinary model, and an optimizer of its parameters."""
    torch.manual_seed(0)
    model = make_tiny_vit() if method.startswith("esn") else make_classifier()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    options = {"train_epochs": 1, "train_mb_size": 12, "eval_mb_size": 24} | options
    options |= {"optimizer": optimizer, "plugins": create_plugins(model, optimizer)}
    if method == "naive":
        return Naive(model=model, **{"evaluator": create_silent_evaluator} | options)
    cheap_options = {"temperatures": [0.5, 1.0]} if method.startswith("esn") else {"side_epochs": 1}
    strategy = make_strategy(method, model, **options | cheap_options)
    strategy.model.precision = "float32"
    return strategy
