"""The ablations of the MUC paper."""

from collections import Counter
from copy import deepcopy

import pytest
import torch

from avalanche_esn_muc import ExemplarPlugin
from avalanche_esn_muc.muc.importance import compute_penalty_weights
from avalanche_esn_muc.muc.losses import side_loss
from tests.support import (
    CallbackPlugin,
    make_nc_benchmark,
    make_strategy,
    train_strategy,
)


def test_constant_stability_factor_scales_side_importance():
    importance = torch.tensor([[1.0, 0.0], [2.0, 1.0], [4.0, 3.0]])
    assert compute_penalty_weights(importance, 1.5).tolist() == [1 + 1.5 * 3, 1.5 * 2]
    fixed, adaptive = (train_strategy("muc-mas", strength=10, stability=each).model for each in (0.0, None))
    assert not fixed.extractor[0].weight.equal(adaptive.extractor[0].weight)


def test_side_scores_use_each_side_classifier():
    model = train_strategy("muc-lwf", make_nc_benchmark(6, 3, fixed_class_order=[1, 5, 0, 2, 4, 3])).model.eval()
    images = torch.randn(5, 3, 8, 8)
    features, scores = model.encode(images), model.side_scores(images)
    for head in model.heads:
        for side in range(3):
            expected = features @ head.side_weight[side].T + head.side_bias[side]
            torch.testing.assert_close(scores[:, side, head.classes], expected)


def test_one_stage_training_adds_side_loss_to_each_step():
    ood, differences = torch.randn(1, 3, 8, 8), []

    def record_difference(strategy):
        model, head = deepcopy(strategy.model), strategy.model.heads[-1]
        ood_logits = head.compute_side_logits(model.encode(ood))
        features = model.encode(strategy.mb_x)
        cross_entropy = torch.nn.functional.cross_entropy(head.main(features), strategy.mb_y)
        differences.append(
            (
                strategy.loss - cross_entropy - side_loss(head.compute_side_logits(features), strategy.mb_y, ood_logits)
            ).item()
        )

    side_weights = []
    recorder = CallbackPlugin(
        before_backward=record_difference,
        after_update=lambda s: side_weights.append(s.model.heads[0].side_weight.detach().clone()),
    )
    strategy = make_strategy("muc-mas", ood_data=ood, one_stage=True, plugins=[recorder])
    strategy.train(make_nc_benchmark().train_stream[0])
    head = strategy.model.heads[0]
    assert len(differences) == 4 and max(map(abs, differences)) < 1e-4
    assert (
        not side_weights[0].equal(side_weights[1])
        and head.side_weight.equal(side_weights[-1])
        and not head.side_weight.requires_grad
    )


def test_one_stage_training_excludes_ood_images_from_running_statistics():
    expected, matches = [], []

    def compute_expected_buffers(strategy):
        model_copy = deepcopy(strategy.model)
        model_copy.encode(strategy.mb_x)
        expected[:] = model_copy.extractor.buffers()

    def record_difference(strategy):
        matches.extend(map(torch.equal, expected, strategy.model.extractor.buffers(), strict=True))

    recorder = CallbackPlugin(before_forward=compute_expected_buffers, after_backward=record_difference)
    make_strategy("muc-mas", one_stage=True, plugins=[recorder]).train(make_nc_benchmark().train_stream[0])
    assert matches and all(matches)


@pytest.mark.parametrize("method", ["muc-lwf", "muc-mas"])
def test_exemplars_are_balanced_within_budget_and_prevent_forgetting(method):
    counts, benchmark = [], make_nc_benchmark(6, 3)
    recorder = CallbackPlugin(before_training_exp=lambda s: counts.append(Counter(map(int, s.adapted_dataset.targets))))
    strategy = train_strategy(method, benchmark, exemplars=12, train_epochs=8, plugins=[recorder])
    assert [[count[label] for label in range(6)] for count in counts[1:]] == [[6, 6, 12, 12, 0, 0], [3] * 4 + [12] * 2]
    (plugin,) = (each for each in strategy.plugins if isinstance(each, ExemplarPlugin))
    assert sorted(int(label) for data in plugin.get_exemplars(3) for label in data.targets) == sorted([*range(6)] * 2)
    assert strategy.eval(benchmark.test_stream)["Final_Accuracy/eval_phase/test_stream"] >= 0.9
    with pytest.raises(ValueError, match="exemplars"):
        make_strategy("muc-lwf", strategy.model, exemplars=12).train(benchmark.train_stream[0])
