"""The accuracy matrix and the metrics derived from it."""

import pytest
import torch
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_esn_muc import incremental_metrics
from avalanche_esn_muc.training.metrics import (
    compute_final_accuracy,
    compute_final_forgetting,
    create_default_evaluator,
)
from tests.support import BENCHMARKS, METHODS, load_images_and_labels, make_nc_benchmark, make_strategy, train_strategy

NAN = float("nan")


def test_final_accuracy_and_forgetting_match_known_values():
    # The maximum of stage 0 is in row 1. The 0.9 of stage 1 precedes its training, and is ignored.
    matrix = torch.tensor([[0.8, 0.9, NAN], [0.9, 0.6, NAN], [0.5, 0.7, 0.9]])
    assert compute_final_accuracy(matrix) == pytest.approx(0.7)
    assert compute_final_forgetting(matrix) == pytest.approx(((0.9 - 0.5) + (0.6 - 0.7)) / 2)


def test_forgetting_without_comparable_entries():
    assert compute_final_forgetting(torch.tensor([[0.8]])) == 0
    assert compute_final_forgetting(torch.tensor([[NAN, NAN], [0.5, 0.6]])) is None
    assert compute_final_forgetting(torch.tensor([[0.5], [0.6]])) is None
    assert compute_final_forgetting(torch.tensor([[0.5], [0.6], [0.7]])) is None


def test_accuracy_matrix_matches_avalanche_for_any_strategy():
    benchmark, model = make_nc_benchmark(6, 3), nn.Sequential(nn.Flatten(), nn.Linear(192, 6))
    evaluator = EvaluationPlugin(accuracy_metrics(experience=True), incremental_metrics())
    strategy = Naive(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), evaluator=evaluator, eval_every=1)
    rows = []
    for experience in benchmark.train_stream:
        strategy.train(experience, eval_streams=[benchmark.test_stream])
        metrics = strategy.eval(benchmark.test_stream)
        rows.append([metrics[f"Top1_Acc_Exp/eval_phase/test_stream/Task000/Exp00{index}"] for index in range(3)])
    torch.testing.assert_close(metrics["Accuracy_Matrix/eval_phase/test_stream"].float(), torch.tensor(rows))
    assert metrics["Final_Accuracy/eval_phase/test_stream"] == pytest.approx(sum(rows[-1]) / 3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("benchmark_name", ["shuffled", "domains", "mixed"])
def test_stage_accuracy_is_fraction_of_correct_stage_selections(method, benchmark_name):
    benchmark = BENCHMARKS[benchmark_name]()
    strategy = train_strategy(method, benchmark)
    reported = strategy.eval(benchmark.test_stream)["Stage_Accuracy/eval_phase/test_stream"]
    model = strategy.model.eval()
    is_correct = [
        model.predict(load_images_and_labels(each)[0]).stage == stage
        for stage, each in enumerate(benchmark.test_stream)
    ]
    assert reported == pytest.approx(torch.cat(is_correct).double().mean())


def test_stage_accuracy_ignores_images_without_target_stage():
    benchmark, strategy = make_nc_benchmark(), make_strategy("esn")
    strategy.train(benchmark.train_stream[0])
    assert strategy.eval(benchmark.test_stream)["Stage_Accuracy/eval_phase/test_stream"] == 1
    benchmark = BENCHMARKS["new instances"]()
    assert "Stage_Accuracy/eval_phase/test_stream" not in train_strategy("esn", benchmark).eval(benchmark.test_stream)


def test_default_epoch_metrics_match_avalanche():
    avalanche_evaluator = EvaluationPlugin(accuracy_metrics(epoch=True), loss_metrics(epoch=True))
    expected, actual = (
        train_strategy("muc-lwf", evaluator=each).evaluator for each in (avalanche_evaluator, create_default_evaluator)
    )
    assert len(expected.get_last_metrics()) == 2
    assert actual.get_last_metrics() == pytest.approx(expected.get_last_metrics())
