"""The conformance suite: every strategy on every type of benchmark."""

import gc
from copy import deepcopy
from types import FunctionType, ModuleType

import pytest
import torch
from avalanche.training.templates import SupervisedTemplate

from tests.support import (
    BENCHMARKS,
    METHODS,
    CallbackPlugin,
    assert_identical,
    copy_state,
    load_images_and_labels,
    make_model,
    make_strategy,
)


@pytest.fixture(scope="module", params=[(m, b) for m in METHODS for b in BENCHMARKS], ids="-".join)
def training_result(request):
    method, benchmark_name = request.param
    torch.set_num_threads(1)
    benchmark, outputs = BENCHMARKS[benchmark_name](), []

    def record_outputs(strategy):
        outputs.append((strategy.mb_output.detach(), strategy.mb_y, strategy.loss.detach()))

    recorder = CallbackPlugin(after_training_iteration=record_outputs, after_eval_iteration=record_outputs)
    strategy = make_strategy(method, train_epochs=30 if method.startswith("esn") else 8, plugins=[recorder])
    heads = []
    for experience in benchmark.train_stream:
        strategy.train(experience)
        heads.append(copy_state(strategy.model.heads[-1]))
        metrics = strategy.eval(benchmark.test_stream)
    strategy.model.eval()
    return {"method": method, "benchmark": benchmark, "strategy": strategy, "model": strategy.model} | {
        "heads": heads,
        "metrics": metrics,
        "outputs": outputs,
    }


def test_each_experience_adds_one_head_with_its_class_ids(training_result):
    assert isinstance(training_result["strategy"], SupervisedTemplate)
    expected = [sorted(set(map(int, each.dataset.targets))) for each in training_result["benchmark"].train_stream]
    assert [head.classes.tolist() for head in training_result["model"].heads] == expected


def test_first_stage_reaches_high_accuracy(training_result):
    assert training_result["metrics"]["Accuracy_Matrix/eval_phase/test_stream"][0, 0] >= 0.9


def test_old_heads_remain_bit_identical(training_result):
    for head, expected_state in zip(training_result["model"].heads, training_result["heads"], strict=True):
        assert_identical(head, expected_state)


def test_outputs_are_finite_with_one_column_per_label(training_result):
    for output, labels, loss in training_result["outputs"]:
        assert output.shape[0] == len(labels) and output.shape[1] > labels.max()
        assert output.isfinite().all() and loss.isfinite().all()


def test_model_accuracy_matches_reported_accuracy(training_result):
    reported = training_result["metrics"]["Accuracy_Matrix/eval_phase/test_stream"][-1]
    for experience, accuracy in zip(training_result["benchmark"].test_stream, reported, strict=True):
        images, labels = load_images_and_labels(experience)
        assert (training_result["model"](images).argmax(dim=1) == labels).double().mean() == pytest.approx(accuracy)


def test_prediction_is_independent_of_batch(training_result):
    images = torch.cat(
        [load_images_and_labels(experience)[0][::4] for experience in training_result["benchmark"].test_stream]
    )
    batch_scores, single_scores = (
        training_result["model"](images),
        torch.cat([training_result["model"](image[None]) for image in images]),
    )
    # The within-class variance is tiny, so the Gaussians' scores are differences of terms near 10,000.
    torch.testing.assert_close(
        batch_scores, single_scores, atol=5e-3 if training_result["method"] == "muc-plus" else 1e-3, rtol=1e-4
    )
    assert batch_scores.argmax(dim=1).equal(single_scores.argmax(dim=1))


def test_new_model_loads_state_dict(training_result):
    new_model = make_model(training_result["method"]).eval()
    new_model.load_state_dict(training_result["model"].state_dict())
    images, _ = load_images_and_labels(training_result["benchmark"].test_stream[0])
    assert new_model(images).equal(training_result["model"](images))


def find_unregistered_tensors(model):
    """Return the tensors that are reachable from `model` through any object or closure, except its `state_dict`."""
    visited_ids = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    tensors, stack = [], [model]
    while stack:
        item = stack.pop()
        if id(item) in visited_ids or isinstance(item, type | ModuleType):
            continue
        visited_ids.add(id(item))
        if isinstance(item, torch.Tensor):
            tensors.append(item.to_dense())
        else:
            stack += (item.__closure__ or ()) if isinstance(item, FunctionType) else gc.get_referents(item)
    return tensors


def test_tensors_outside_state_dict_depend_on_weights_only(training_result):
    model, new_model = training_result["model"], make_model(training_result["method"]).eval()
    new_model.load_state_dict(model.state_dict())
    with torch.no_grad():
        model(load_images_and_labels(training_result["benchmark"].test_stream[0])[0])
        new_model(torch.zeros(1, 3, 8, 8))
    memoized_tensors = find_unregistered_tensors(model)
    # ESN memoizes its folded weights, which shows that the search reaches private caches.
    assert bool(memoized_tensors) == training_result["method"].startswith("esn")
    torch.testing.assert_close(memoized_tensors, find_unregistered_tensors(new_model), rtol=0, atol=0)
    assert not find_unregistered_tensors(deepcopy(model))


def test_training_leaves_no_hooks_or_gradients(training_result):
    assert not any(module._forward_hooks for module in training_result["model"].modules())
    assert all(parameter.grad is None for parameter in training_result["model"].parameters())
