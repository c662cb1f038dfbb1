"""The rule that decides whether a claim is reproduced."""

import pytest

from experiments.claims import CLAIMS, get_final_forgetting
from experiments.common.claims import define_gain_claim, define_range_claim, define_value_claim, evaluate_claim
from experiments.common.protocols import create_muc_run
from experiments.common.results import ResultStore
from experiments.run_all import list_jobs
from tests.experiments.support import save_result

RUNS = RUN, BASELINE_RUN = create_muc_run("muc-lwf"), create_muc_run("lwf")
GAIN_CLAIM = define_gain_claim("", RUNS, "3 to 5")


@pytest.fixture
def store(tmp_path):
    return ResultStore(tmp_path)


@pytest.mark.parametrize(
    ("claim", "passing_accuracy", "failing_accuracy"),
    [
        (define_value_claim("", RUN, "50"), 0.49, 0.489),
        (define_value_claim("", RUN, "50 ± 1.5"), 0.47, 0.469),
        (define_value_claim("", RUN, "10 ± 0.1", get_final_forgetting, is_upper_bound=True), 0.79, 0.789),
        (GAIN_CLAIM, 0.415, 0.414),
        (define_gain_claim("", RUNS), 0.41, 0.409),
        (define_range_claim("", RUNS, "0.5"), 0.385, 0.384),
    ],
)
def test_verdict_changes_at_threshold(claim, passing_accuracy, failing_accuracy, store):
    save_result(store, BASELINE_RUN, 0.4)
    for accuracy, expected in ((passing_accuracy, "reproduced"), (failing_accuracy, "not reproduced")):
        save_result(store, RUN, accuracy, ood=("svhn", 10_000))
        assert evaluate_claim(claim, store).verdict == expected


@pytest.mark.parametrize("options", [{"size": "short"}, {"ood": ("photos", 10)}, {"data": ("cifar100", 600)}])
def test_deviating_runs_give_value_but_no_verdict(options, store):
    save_result(store, RUN, 0.5, **options)
    save_result(store, BASELINE_RUN, 0.4, **options)
    assert evaluate_claim(GAIN_CLAIM, store)[:2] == ([pytest.approx(10)], "not tested")


def test_gain_is_paired_by_size_and_seed(store):
    save_result(store, RUN, 0.9, seed=0)
    save_result(store, BASELINE_RUN, 0.1, "short", seed=0)
    save_result(store, BASELINE_RUN, 0.4, seed=1)
    assert evaluate_claim(GAIN_CLAIM, store)[:2] == ([], "not tested")
    save_result(store, RUN, 0.45, seed=1)
    assert evaluate_claim(GAIN_CLAIM, store) == ([pytest.approx(5)], "reproduced", "full protocol, 1 seed")


def test_small_gain_requires_three_seeds(store):
    verdicts = []
    for seed in range(3):
        save_result(store, RUN, 0.41, seed=seed)
        save_result(store, BASELINE_RUN, 0.4, seed=seed)
        verdicts.append(evaluate_claim(define_gain_claim("", RUNS, "0.9"), store).verdict)
    assert verdicts == ["not tested", "not tested", "reproduced"]


def test_run_all_includes_every_run_that_a_claim_requires():
    queued = {(job.run.name, job.seed) for job in list_jobs()}
    assert {
        (run.name, seed) for claim in CLAIMS for run in claim.runs for seed in range(claim.min_seed_count)
    } <= queued
