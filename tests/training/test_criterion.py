"""Criteria that work in class ids, compared with direct calculations on the relevant columns."""

import pytest
import torch
from avalanche.training.losses import MaskedCrossEntropy
from avalanche.training.plugins import GEMPlugin
from timm.loss import LabelSmoothingCrossEntropy
from torch import nn
from torch.nn import functional as F

from tests.support import METHODS, CallbackPlugin, make_nc_benchmark, make_strategy, train_strategy

WEIGHT = torch.arange(1.0, 7.0)
CLASS_ORDER = [3, 1, 0, 4, 5, 2]


class WeightedLoss(nn.CrossEntropyLoss):
    """A subclass, which the strategy cannot evaluate on a subset of the columns."""


def make_reference(**options):
    def compute_loss(logits, targets, class_ids):
        weight = options["weight"][class_ids] if "weight" in options else None
        indices = torch.tensor([class_ids.index(target) for target in targets.tolist()])
        indices[targets == options.get("ignore_index", -1)] = -100
        return F.cross_entropy(logits[:, class_ids], indices, weight, label_smoothing=options.get("smoothing", 0.0))

    return compute_loss


CRITERIA = {
    "weights": (lambda: nn.CrossEntropyLoss(WEIGHT), make_reference(weight=WEIGHT)),
    "smoothing": (lambda: nn.CrossEntropyLoss(label_smoothing=0.1), make_reference(smoothing=0.1)),
    "ignore_index": (lambda: nn.CrossEntropyLoss(ignore_index=1), make_reference(ignore_index=1)),
    "timm smoothing": (LabelSmoothingCrossEntropy, make_reference(smoothing=0.1)),
    "masked": (MaskedCrossEntropy, make_reference()),
    "masked, all": (lambda: MaskedCrossEntropy(mask="all"), make_reference()),
    "subclass": (lambda: WeightedLoss(WEIGHT), make_reference(weight=WEIGHT)),
    "function": (lambda: lambda x, y: F.cross_entropy(x, y, WEIGHT), make_reference(weight=WEIGHT)),
}


@pytest.mark.parametrize("method", ["esn", "muc-plus"])
@pytest.mark.parametrize("name", CRITERIA)
def test_loss_matches_reference_in_training_and_evaluation(method, name):
    (create_criterion, compute_reference), pairs = CRITERIA[name], []

    def record_losses(strategy):
        heads = strategy.model.stages[-1:] if strategy.is_training else strategy.model.stages
        class_ids = sorted(class_id for head in heads for class_id in head.class_ids)
        pairs.append((strategy.criterion(), compute_reference(strategy.mb_output, strategy.mb_y, class_ids)))

    recorder = CallbackPlugin(after_forward=record_losses, after_eval_forward=record_losses)
    benchmark = make_nc_benchmark(6, 3, fixed_class_order=CLASS_ORDER)
    strategy = make_strategy(method, criterion=create_criterion(), plugins=[recorder], train_epochs=1)
    strategy.train(benchmark.train_stream[:2])
    strategy.eval(benchmark.test_stream[:2])
    assert len(pairs) == 6
    torch.testing.assert_close(*zip(*pairs, strict=True), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CRITERIA)
def test_criterion_stays_finite_in_stock_plugin_and_on_unlearned_experience(name):
    losses, benchmark = [], make_nc_benchmark(6, 3, fixed_class_order=CLASS_ORDER)
    recorder = CallbackPlugin(after_eval_iteration=lambda strategy: losses.append(strategy.loss))
    plugins = [GEMPlugin(8, 0.5), recorder]
    strategy = make_strategy("muc-lwf", criterion=CRITERIA[name][0](), plugins=plugins, train_epochs=1)
    strategy.eval(benchmark.test_stream)
    strategy.train(benchmark.train_stream[:2])
    strategy.eval(benchmark.test_stream)
    assert len(losses) == 6 and torch.stack(losses).isfinite().all()


@pytest.mark.parametrize("method", METHODS)
def test_custom_criterion_receives_class_ids_and_no_probability_outside_new_head(method):
    records = []

    def criterion(logits, targets):
        records.append((set(targets.tolist()), (logits.softmax(dim=1).mean(dim=0) > 1e-6).nonzero()[:, 0].tolist()))
        return F.cross_entropy(logits, targets)

    benchmark = make_nc_benchmark(fixed_class_order=[3, 1, 0, 2])
    train_strategy(method, benchmark, criterion=criterion, train_epochs=1, train_mb_size=64)
    assert records == [({1, 3}, [1, 3]), ({0, 2}, [0, 2])]


def test_weight_with_one_entry_per_class_of_head_trains():
    strategy = train_strategy("muc-lwf", criterion=nn.CrossEntropyLoss(torch.tensor([1.0, 2.0])))
    assert len(strategy.model.heads) == 2
    with pytest.raises(ValueError, match="2 entries, so it lacks class id 3"):
        strategy.eval(make_nc_benchmark().test_stream)
