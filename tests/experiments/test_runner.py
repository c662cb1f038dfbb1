"""The experiment runner and its command line."""

from dataclasses import replace

import pytest
from avalanche.training.templates import SupervisedTemplate

from experiments import muc_figure5
from experiments.common.cli import main
from experiments.common.comparisons import create_comparison_run
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import create_esn_run, create_muc_run
from experiments.common.results import ResultStore
from experiments.common.rows import Row
from experiments.common.runner import ExperimentRunner
from tests.support import write_image_directory


def test_runner_prints_estimates_and_executes_each_seed_once(tmp_path, photos, backbone, capsys):
    run = create_esn_run().create_variant("small", backbone=backbone, experiences=2)
    experiment = define_final_metrics_table("title", [Row("ESN", replace(run, short_fields={"epochs": 2}))])
    arguments = ["--size=short", f"--data=cifar100={photos}", f"--runs={tmp_path}", f"--results={tmp_path / 'results'}"]
    for seed_count in (1, 3):
        main(experiment, "script", [*arguments, f"--seeds={seed_count}"])
    output = capsys.readouterr().out
    assert output.count("seed 0: about") == 1 and "Pending runs: 2, about" in output
    assert "shortened (2 epochs, 32 of 60,000 images), substitute data (photos), 3 seeds" in output


def test_dataset_without_download_exits_with_data_option_hint(tmp_path):
    arguments = ["--only", "muc-mas-cifar100-5-facescrub", f"--runs={tmp_path}", f"--results={tmp_path}"]
    with pytest.raises(SystemExit, match="--data facescrub=DIRECTORY"):
        main(muc_figure5.EXPERIMENT, "script", arguments)


def test_data_option_without_name_is_rejected(capsys):
    with pytest.raises(SystemExit):
        main(muc_figure5.EXPERIMENT, "script", ["--data", "images"])
    assert "expected NAME=DIRECTORY, got 'images'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("base_run", "method", "buffer_size"),
    [(create_esn_run(), "er", 8), (create_esn_run(), "ewc", 0), (create_muc_run("lwf"), "icarl", 8)],
    ids=["er", "ewc", "icarl"],
)
def test_comparison_resumes_after_last_finished_stage(
    base_run, method, buffer_size, tmp_path, monkeypatch, small_resnet
):
    run, train, started_stages = create_comparison_run(base_run, method, buffer_size), SupervisedTemplate.train, []

    def compute_accuracy_matrix(directory):
        runner = ExperimentRunner(directory, "smoke", ResultStore(directory, ("smoke",)))
        runner.execute_missing_runs([run], 1)
        return runner.store.load(run)[0]["accuracy_matrix"]

    def interrupt_second_stage_once(strategy, experience):
        started_stages.append(experience.current_experience)
        if started_stages == [0, 1]:
            raise KeyboardInterrupt
        return train(strategy, experience)

    expected = compute_accuracy_matrix(tmp_path / "uninterrupted")
    monkeypatch.setattr(SupervisedTemplate, "train", interrupt_second_stage_once)
    with pytest.raises(KeyboardInterrupt):
        compute_accuracy_matrix(tmp_path / "interrupted")
    assert compute_accuracy_matrix(tmp_path / "interrupted") == expected and started_stages == [0, 1, 1]


def test_brief_size_reduces_images_stages_and_exemplars(tmp_path, small_resnet):
    data_directory = write_image_directory(tmp_path / "data", list("abcdefghij"), (("train", 3), ("test", 1)))
    settings = {"model": {"preprocessing": {"size": [8, 8]}}, "strategy": {"exemplars": 20}}
    run = replace(create_muc_run("lwf").create_variant("exemplars", **settings), short_fields={"epochs": 2})
    runner = ExperimentRunner(tmp_path, "brief", ResultStore(tmp_path), {"cifar100": data_directory})
    runner.execute_missing_runs([run], 1)
    (result,) = runner.store.load(run)
    assert result["settings"]["strategy_settings"] == {"exemplars": 6} and len(result["accuracy_matrix"]) == 2
    assert runner.store.get_status(run).startswith("shortened (2 epochs, 150 images per class, 2 stages, 6 exemplars)")
