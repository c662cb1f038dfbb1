"""MUC's equations compared with reference implementations, and its model and plugins."""

import math
from copy import deepcopy
from itertools import combinations

import pytest
import torch
from avalanche.training import LearningWithoutForgetting
from avalanche.training.plugins import ReplayPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from avalanche_esn_muc import MUCMAS, MUCLwF, MUCModel, SideClassifierPlugin, SideLwFPlugin, SideMASPlugin
from avalanche_esn_muc.muc.importance import (
    compute_penalty_weights,
    compute_stability_factor,
    compute_summed_importance,
)
from avalanche_esn_muc.muc.losses import discrepancy_loss, distillation_loss, side_loss
from avalanche_esn_muc.muc.model import TaskHeads
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from tests.muc.reference import compute_reference_divergence, compute_reference_importance, get_reference_classifiers
from tests.support import (
    CallbackPlugin,
    assert_identical,
    copy_state,
    load_images_and_labels,
    make_image,
    make_model,
    make_nc_benchmark,
    make_ood_images,
    make_strategy,
    make_tiny_extractor,
    train_strategy,
)

parametrize_method = pytest.mark.parametrize("method", ["muc-lwf", "muc-mas"])
parametrize_side_count = pytest.mark.parametrize("side_count", [0, 1, 3])


def get_importance(strategy):
    return strategy.get_plugin_states()["importance"]


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_side_loss_matches_reference(count):
    logits, ood, targets = torch.randn(6, count, 4), torch.randn(5, count, 4), torch.randint(4, (6,))
    pairs = [pair for image in ood for pair in combinations(image.softmax(dim=1).tolist(), 2)]
    distance = sum(abs(p - q) for first, second in pairs for p, q in zip(first, second, strict=True)) / 4 / 5
    entropy = sum(-math.log(side.softmax(0)[y]) for image, y in zip(logits, targets, strict=True) for side in image) / 6
    assert discrepancy_loss(ood).item() == pytest.approx(distance, abs=1e-6)
    assert side_loss(logits, targets, ood).item() == pytest.approx(entropy - distance, abs=1e-5)


def test_distillation_without_side_heads_matches_avalanche_lwf():
    logits, teacher = torch.randn(2, 6, 5)
    expected = LearningWithoutForgetting(temperature=2)._distillation_loss(logits, teacher, range(5))
    torch.testing.assert_close(distillation_loss(logits[:, None], teacher[:, None], 2), expected)


@parametrize_side_count
def test_lwf_loss_matches_eq_14_with_teacher_in_train_mode(side_count):
    teacher, differences = [], []

    def record_difference(strategy):
        model, images, task = strategy.model, strategy.mb_x, len(strategy.model.heads)
        features = deepcopy(model.extractor)(images)
        expected = F.cross_entropy(model.heads[-1].main(features), strategy.mb_y % 2)
        if task > 1:
            old_features, terms = deepcopy(teacher[-1])(images), []
            for classifiers in zip(*(get_reference_classifiers(head) for head in model.stages[:-1]), strict=True):
                logits, teacher_logits = (
                    torch.cat([each(f) for each in classifiers], dim=1) for f in (features, old_features)
                )
                terms.append(compute_reference_divergence(logits, teacher_logits))
            expected = (expected + (task - 1) * (terms[0] + sum(terms[1:]) / max(1, side_count))) / task
        differences.append(abs(strategy.loss.item() - expected.item()))

    recorder = CallbackPlugin(
        before_training_exp=lambda s: teacher.append(deepcopy(s.model.extractor)), before_backward=record_difference
    )
    train_strategy(
        "muc-lwf",
        make_nc_benchmark(6, 3),
        make_model("muc-lwf", side_classifiers=side_count),
        plugins=[recorder],
        train_epochs=4,
    )
    assert len(differences) == 24 and max(differences) < 1e-5


def test_lwf_step_runs_extractor_and_frozen_teacher_once():
    benchmark, calls, teachers = make_nc_benchmark(), [], []

    def record_teacher(strategy):
        plugin = next(plugin for plugin in strategy.plugins if isinstance(plugin, SideLwFPlugin))
        teachers.append(copy_state(plugin.teacher))
        calls.append("end")

    strategy = make_strategy("muc-lwf", train_mb_size=24)
    strategy.train(benchmark.train_stream[0])
    strategy.model.extractor[0].register_forward_hook(lambda *_: calls.append("pass"))
    strategy.plugins.append(CallbackPlugin(after_training_iteration=record_teacher))
    strategy.train(benchmark.train_stream[1])
    # The second phase adds one pass for each of three views and one for the OOD images, for any number of epochs.
    assert calls == ["pass", "pass", "end"] * 2 + ["pass"] * 4
    assert_identical(*teachers)


@parametrize_side_count
def test_importance_matches_loop_over_images_and_heads(side_count):
    extractor, head, images = make_tiny_extractor().eval(), TaskHeads(range(4), 16, side_count), torch.randn(5, 3, 8, 8)
    torch.testing.assert_close(
        compute_summed_importance(extractor, head, images), compute_reference_importance(extractor, head, images)
    )


def test_importance_matches_reference_on_resnet32():
    model, images = MUCModel().eval(), torch.randn(2, 3, 12, 12)
    model.add_head([0, 1, 2])
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.3, 0.8)
    arguments = model.extractor, model.heads[0], images
    torch.testing.assert_close(
        compute_summed_importance(*arguments), compute_reference_importance(*arguments), atol=1e-5, rtol=1e-3
    )


def test_stability_factor_and_penalty_weights_match_reference():
    importance = torch.rand(4, 50, dtype=torch.float64)
    expected = []
    for alpha, *deltas in importance.T.tolist():
        deviation = math.sqrt(sum((delta - alpha) ** 2 for delta in deltas) / 3) / alpha
        expected.append(alpha + math.exp(1 - deviation) * sum(deltas) / 3)
    assert compute_penalty_weights(importance).tolist() == pytest.approx(expected)
    assert compute_penalty_weights(importance[:1]).equal(importance[0])
    assert compute_stability_factor(torch.zeros(2), torch.tensor([[0.0, 9.0]])).tolist() == pytest.approx([math.e, 0])


def test_mas_sums_mean_importance_of_each_task_in_eval_mode():
    strategy, expected = make_strategy("muc-mas"), {}
    for experience in make_nc_benchmark().train_stream:
        strategy.train(experience)
        model, images = strategy.model.eval(), load_images_and_labels(experience)[0]
        for name, total in compute_reference_importance(model.extractor, model.heads[-1], images).items():
            expected[name] = expected.get(name, 0) + total / len(images)
    torch.testing.assert_close(get_importance(strategy), expected)


def test_closed_form_penalty_matches_autograd_of_eq_11():
    anchors, differences = [], []

    def record_difference(strategy):
        if len(strategy.model.heads) == 2:
            extractor = deepcopy(strategy.model.extractor)
            loss = F.cross_entropy(strategy.model.heads[1].main(extractor(strategy.mb_x)), strategy.mb_y - 2)
            for name, value in extractor.named_parameters():
                weights = compute_penalty_weights(get_importance(strategy)[name])
                loss = loss + 0.5 * (weights * (value - anchors[1][name]) ** 2).sum()
            gradients = [value.grad for value in strategy.model.extractor.parameters()]
            torch.testing.assert_close(gradients, list(torch.autograd.grad(loss, list(extractor.parameters()))))
            differences.append(abs(strategy.loss.item() - loss.item()))

    recorder = CallbackPlugin(
        before_training_exp=lambda s: anchors.append(copy_state(s.model.extractor)), after_backward=record_difference
    )
    train_strategy("muc-mas", strength=0.5, plugins=[recorder])
    assert len(differences) == 4 and max(differences) < 1e-5


def test_mas_without_earlier_importance_raises_value_error():
    benchmark, strategy = make_nc_benchmark(), make_strategy("muc-mas")
    strategy.train(benchmark.train_stream[0])
    with pytest.raises(ValueError, match="importance"):
        make_strategy("muc-mas", strategy.model).train(benchmark.train_stream[1])


@parametrize_method
def test_second_phase_modifies_only_side_heads(method):
    states = []
    strategy = make_strategy(
        method, plugins=[CallbackPlugin(after_training_epoch=lambda s: states.append(copy_state(s.model)))]
    )
    strategy.train(make_nc_benchmark().train_stream[0])
    changed = [name for name, value in strategy.model.state_dict().items() if not value.equal(states[-1][name])]
    assert changed == ["heads.0.side_weight", "heads.0.side_bias"]


def test_side_heads_agree_on_task_and_disagree_on_ood_images():
    benchmark = make_nc_benchmark(4, 1)
    model = train_strategy("muc-lwf", benchmark, train_epochs=10, side_epochs=200).model.eval()
    images, labels = load_images_and_labels(benchmark.test_stream[0])
    task_logits, ood = (model.heads[0].compute_side_logits(model.encode(each)) for each in (images, make_ood_images()))
    assert (task_logits.argmax(dim=2) == labels[:, None]).all()
    assert discrepancy_loss(ood) > 5 * discrepancy_loss(task_logits)


def test_ood_data_accepts_labeled_unlabeled_and_pil_images():
    images, pil_images = make_ood_images(), [make_image("other", index) for index in range(5)]
    expected = train_strategy("muc-lwf").model
    for data in (TensorDataset(images), TensorDataset(images, torch.zeros(20)), list(images)):
        assert_identical(train_strategy("muc-lwf", ood_data=data).model, expected)
    prepared = [expected.eval_transform(each) for each in pil_images]
    assert_identical(
        train_strategy("muc-lwf", ood_data=pil_images).model, train_strategy("muc-lwf", ood_data=prepared).model
    )


def test_ood_shape_mismatch_raises_before_training():
    strategy = make_strategy("muc-lwf", ood_data=torch.zeros(4, 1, 8, 8))
    with pytest.raises(ValueError, match=r"\(1, 8, 8\)"):
        strategy.train(make_nc_benchmark().train_stream[0])
    assert strategy.clock.train_iterations == 0


@parametrize_method
def test_replayed_classes_unfreeze_all_main_heads(method):
    benchmark, column_counts = make_nc_benchmark(), []

    def criterion(logits, targets):
        column_counts.append(int((logits.softmax(dim=1).amax(dim=0) > 1e-6).sum()))
        return F.cross_entropy(logits, targets)

    strategy = make_strategy(method, plugins=[ReplayPlugin(12)], criterion=criterion, train_epochs=10)
    strategy.train(benchmark.train_stream[0])
    before = copy_state(strategy.model.heads[0])
    strategy.train(benchmark.train_stream[1])
    head = strategy.model.heads[0]
    assert column_counts == [2] * 20 + [4] * 20
    assert not head.main.weight.equal(before["main.weight"]) and head.side_weight.equal(before["side_weight"])
    assert strategy.eval(benchmark.test_stream)["Final_Accuracy/eval_phase/test_stream"] > 0.9


@parametrize_method
def test_frozen_extractor_modules_keep_weights_and_statistics(method):
    extractor = nn.Sequential(make_tiny_extractor().requires_grad_(False), nn.Linear(16, 16))
    frozen, trainable_weight = copy_state(extractor[0]), extractor[1].weight.clone()
    train_strategy(method, model=MUCModel(extractor, 16), eval_every=1)
    assert_identical(extractor[0], frozen)
    assert not extractor[1].weight.equal(trainable_weight)


@pytest.mark.parametrize(("method", "plugin"), [("muc-lwf", SideLwFPlugin), ("muc-mas", SideMASPlugin)])
def test_regularizers_reduce_drift_on_supervised_template(method, plugin):
    def measure_drift(*regularizer):
        benchmark, model = make_nc_benchmark(), make_model(method)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        plugins = [SideClassifierPlugin(make_ood_images(), epochs=10), *regularizer]
        options = {"train_mb_size": 24, "train_epochs": 10, "evaluator": create_silent_evaluator}
        strategy = SupervisedTemplate(model=model, optimizer=optimizer, plugins=plugins, **options)
        strategy.train(benchmark.train_stream[0])
        head, before = copy_state(model.heads[0]), model.extractor[1].weight.clone()
        strategy.train(benchmark.train_stream[1])
        assert_identical(model.heads[0], head)
        return (model.extractor[1].weight - before).norm()

    assert measure_drift(plugin() if method == "muc-lwf" else plugin(5.0)) < 0.8 * measure_drift()


@pytest.mark.parametrize("strategy", [MUCLwF, MUCMAS])
def test_baselines_require_no_ood_data(strategy):
    model = make_model("muc-lwf", side_classifiers=0)
    strategy(model=model, train_epochs=1, evaluator=create_silent_evaluator).train(make_nc_benchmark().train_stream)
    assert model.predict(torch.zeros(1, 3, 8, 8)).scores.shape == (1, 4)


def test_default_extractor_is_resnet32_for_any_image_size():
    model = MUCModel()
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3)]
    assert len(convolutions) == 31
    assert all(layer.weight.is_contiguous(memory_format=torch.channels_last) for layer in convolutions)
    assert model.encode(torch.zeros(2, 3, 20, 44)).shape == (2, 64)


def test_wrong_feature_dim_raises_value_error():
    with pytest.raises(ValueError, match=r"\(2, 16\).*feature_dim=32"):
        MUCModel(make_tiny_extractor(), 32).encode(torch.zeros(2, 3, 8, 8))


class ExtractorWithView(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 7)

    def forward(self, images):
        return self.convolution(images).view(len(images), -1)


@parametrize_method
@pytest.mark.parametrize(("factory", "feature_dim"), [(ExtractorWithView, 16), (nn.Flatten, 192)])
def test_any_module_works_as_extractor(method, factory, feature_dim):
    benchmark, strategy = make_nc_benchmark(), make_strategy(method, MUCModel(factory(), feature_dim), train_epochs=5)
    strategy.train(benchmark.train_stream[0])
    assert strategy.eval(benchmark.test_stream[0])["Final_Accuracy/eval_phase/test_stream"] == 1
    strategy.train(benchmark.train_stream[1])
    assert len(strategy.model.heads) == 2


@pytest.mark.parametrize("stage", [0, 1])
def test_restarted_task_adds_importance_once(stage):
    benchmark = make_nc_benchmark()
    strategy = make_strategy(
        "muc-mas", plugins=[CallbackPlugin(after_training_exp=lambda s: 1 / (len(s.model.heads) - 1 - stage))]
    )
    with pytest.raises(ZeroDivisionError):
        strategy.train(benchmark.train_stream)
    strategy.plugins = [plugin for plugin in strategy.plugins if not isinstance(plugin, CallbackPlugin)]
    strategy.train(benchmark.train_stream[stage:])
    assert_identical(get_importance(strategy), get_importance(train_strategy("muc-mas")))
