"""The experiment scripts, at the smoke size."""

import csv
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from avalanche_esn_muc import MUCModel
from experiments import muc_distillation, muc_table1
from experiments.common.analysis import create_heads_only_run
from experiments.common.cli import main
from experiments.common.experiment import SCRIPT_NAMES, load_experiment
from experiments.common.protocols import create_adapter_variant, create_esn_run, create_muc_run, create_plus_variant
from experiments.common.results import ResultStore
from experiments.common.runner import ExperimentRunner

ADAPTER_RUN = create_adapter_variant(create_esn_run())


@pytest.fixture(scope="module")
def root_directory(tmp_path_factory):
    """Shared, so that a run that occurs in several scripts is trained once."""
    return tmp_path_factory.mktemp("runs")


@pytest.mark.parametrize("script_name", SCRIPT_NAMES)
def test_script_writes_complete_table(script_name, root_directory, small_resnet):
    main(load_experiment(script_name), script_name, ["--size", "smoke", "--runs", str(root_directory)])
    path_stem = root_directory / "smoke/tables" / script_name
    header, *rows = csv.reader(path_stem.with_suffix(".csv").read_text(encoding="utf-8").splitlines())
    assert rows and all(len(row) == len(header) and any(row[1:-1]) for row in rows)
    assert all(row[-1] == "not implemented" or row[-1].startswith("smoke size") for row in rows)
    assert path_stem.with_suffix(".tex").read_text(encoding="utf-8").isascii()
    assert path_stem.with_suffix(".png").exists() == ("figure" in script_name)


def test_runs_with_equal_names_have_equal_fields():
    fields_by_name = {}
    for run in (run for script_name in SCRIPT_NAMES for run in load_experiment(script_name).runs):
        assert fields_by_name.setdefault(run.name, (run.fields, run.short_fields)) == (run.fields, run.short_fields)


@pytest.mark.parametrize(
    ("published_run", "plus_run"),
    [(create_muc_run("lwf"), create_muc_run("muc-plus")), (ADAPTER_RUN, create_plus_variant(ADAPTER_RUN))],
    ids=["lwf", "esn"],
)
def test_heads_of_plus_run_match_published_method(published_run, plus_run, root_directory, small_resnet):
    runner = ExperimentRunner(root_directory, "smoke", ResultStore(root_directory / "pair", ("smoke",)))
    runs = [
        replace(published_run, name=f"{published_run.name}-trained"),
        create_heads_only_run(plus_run, f"{plus_run.name}-heads"),
    ]
    runner.execute_missing_runs(runs, 1)
    (expected,), (actual,) = map(runner.store.load, runs)
    keys = "accuracy_matrix", "final_accuracy", "final_forgetting", "stage_classes"
    assert [actual[key] for key in keys] == [expected[key] for key in keys]


@pytest.mark.parametrize("side_count", [0, 3])
def test_authors_distillation_uses_previous_side_heads_and_trains_old_main_heads(side_count, small_resnet):
    model, plugin = MUCModel(side_classifiers=side_count), muc_distillation.AuthorsLwFPlugin()
    for class_ids in ([0, 1, 2], [3, 4], [5, 6]):
        model.add_head(class_ids)
    plugin.before_training_exp(strategy := SimpleNamespace(model=model, plugins=[]))
    plugin.before_forward(strategy)
    assert all(head.main.weight.requires_grad for head in model.stages)
    logits, targets = torch.randn(2, 4, 1 + side_count, 5)

    def compute_divergence(classifier, first_class):
        student, teacher = ((tensor[:, classifier, first_class:] / 2).softmax(dim=1) for tensor in (logits, targets))
        return (teacher * (teacher / student).log()).sum() / 4

    expected = compute_divergence(0, 0) + sum(compute_divergence(1 + k, 3) / side_count for k in range(side_count))
    torch.testing.assert_close(plugin.compute_distillation_loss(logits, targets), expected)


@pytest.mark.parametrize(
    ("accuracies", "expected"), [([0.9, 0.5], 0), ([0.1, 0.1], -1), ([0.5, 0.4], (0.4 / 0.8 + 0.3 / 0.4) / 2 - 1)]
)
def test_forgetting_ratio_interpolates_between_chance_and_joint_training(accuracies, expected):
    result = {"accuracy_matrix": [[1.0, 0.0], accuracies], "stage_classes": [list("abcde"), list("fghij")]}
    assert muc_table1.compute_mean_ratio(result, [{"accuracy_matrix": [[0.9, 0.5]]}]) == pytest.approx(expected)
