"""Task-incremental evaluation with `use_task_labels=True`."""

import pytest
import torch
from avalanche.benchmarks import task_incremental_benchmark
from avalanche.training.plugins import GEMPlugin, ReplayPlugin

from tests.support import (
    METHODS,
    CallbackPlugin,
    assert_identical,
    load_images_and_labels,
    make_benchmark,
    make_nc_benchmark,
    make_strategy,
    train_strategy,
)

ACCURACY = "Final_Accuracy/eval_phase/test_stream"


def make_zero_based_benchmark():
    return make_nc_benchmark(6, 3, task_labels=True, class_ids_from_zero_in_each_exp=True)


@pytest.mark.parametrize("method", METHODS)
def test_task_labels_mask_scores_without_changing_training(method):
    benchmark, predictions = task_incremental_benchmark(make_benchmark([[0, 3], [1, 2]])), []
    recorder = CallbackPlugin(after_eval_forward=lambda s: predictions.append(s.mb_output.argmax(dim=1)))
    strategy = train_strategy(method, benchmark, use_task_labels=True, plugins=[recorder])
    assert_identical(strategy.model, train_strategy(method, benchmark).model)
    assert strategy.eval(benchmark.test_stream)["Stage_Accuracy/eval_phase/test_stream"] == 1
    for head, experience, prediction in zip(strategy.model.stages, benchmark.test_stream, predictions, strict=True):
        scores = strategy.model.eval()(load_images_and_labels(experience)[0])
        assert prediction.equal(head.classes[scores[:, head.classes].argmax(dim=1)])


@pytest.mark.parametrize("method", METHODS)
def test_class_ids_from_zero_are_learned_per_task(method):
    benchmark = make_zero_based_benchmark()
    strategy = make_strategy(method, use_task_labels=True, train_epochs=30 if method == "esn" else 8)
    for experience in benchmark.train_stream:
        strategy.train(experience)
        results = strategy.eval(benchmark.test_stream)
    assert results["Accuracy_Matrix/eval_phase/test_stream"].diag().min() > 0.9


@pytest.mark.parametrize("method", ["esn-plus", "muc-plus"])
def test_readout_keeps_classes_of_different_tasks_apart(method):
    readouts = [
        train_strategy(method, benchmark, use_task_labels=True).model.readout
        for benchmark in (make_zero_based_benchmark(), make_nc_benchmark(6, 3, task_labels=True))
    ]
    torch.testing.assert_close(readouts[0].weight, readouts[1].weight)
    with pytest.raises(ValueError, match="reuse class ids"):
        readouts[0].remove_classes([0], [[0, 1]] * 3)


def test_replayed_images_train_head_of_their_task():
    benchmark, is_matching = make_zero_based_benchmark(), []

    def compare_logits(strategy):
        features = strategy.model.encode(strategy.mb_x)
        logits = torch.stack([head.main(features) for head in strategy.model.stages], dim=1)
        is_matching.append(strategy.mb_output.allclose(logits[range(len(logits)), strategy.mb_task_id]))

    plugins = [ReplayPlugin(12), CallbackPlugin(before_backward=compare_logits)]
    strategy = train_strategy("muc-lwf", benchmark, use_task_labels=True, plugins=plugins, train_epochs=8)
    assert all(is_matching) and strategy.eval(benchmark.test_stream)[ACCURACY] > 0.95


def test_plugin_without_task_labels_is_rejected_when_tasks_share_class_ids():
    with pytest.raises(ValueError, match=r"GEMPlugin.*share class ids"):
        train_strategy("muc-lwf", make_zero_based_benchmark(), use_task_labels=True, plugins=[GEMPlugin(8, 0.5)])


@pytest.mark.parametrize("create_benchmark", [make_nc_benchmark, lambda: make_benchmark([[0, 1], [2, 3]])])
def test_benchmark_without_task_labels_raises_before_training(create_benchmark):
    strategy = make_strategy("muc-lwf", use_task_labels=True)
    with pytest.raises(ValueError, match="requires a benchmark with distinct task labels"):
        strategy.train(create_benchmark().train_stream)
    assert not strategy.model.stages
