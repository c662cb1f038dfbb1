"""The results of a run, the protection of its directory, and the cache that runs share."""

import json
import shutil
from dataclasses import replace

import pytest
from filelock import FileLock

from avalanche_esn_muc import RehearsalPlugin, load_model
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.runner import run_training
from tests.runs.support import FIXTURE_DIRECTORY, assert_same_run, read_files
from tests.support import assert_identical, make_image, start_python, wait_for_output


def test_results_record_metrics_settings_and_environment(make_config, tmp_path):
    results = run_training(make_config("esn", epochs=60), tmp_path / "run")
    (initial_accuracy, untrained_accuracy), (old_accuracy, new_accuracy) = results["accuracy_matrix"]
    assert results == json.loads((tmp_path / "run/results.json").read_text())
    assert (initial_accuracy, untrained_accuracy) == (1, 0)
    assert results["final_accuracy"] == (old_accuracy + new_accuracy) / 2
    assert results["final_forgetting"] == initial_accuracy - old_accuracy
    assert results["stage_classes"] == [["ant", "bee"], ["cat", "dog"]]
    assert [sum(counts) for counts in results["energy_histograms"]["own"]] == [4, 4]
    assert results["settings"]["data"]["images"] == 32 and results["settings"]["seed"] == 0
    assert results["seconds"] > 0 and results["versions"]["torch"] and results["hardware"]["cores"]
    assert not (tmp_path / "run/checkpoints").exists()


def test_run_writes_format_2_with_all_files_and_keys_of_format_1(make_config, tmp_path):
    run_directory, fixture_directory = tmp_path / "run", FIXTURE_DIRECTORY / "run-format-1"
    results = run_training(make_config("muc-mas"), run_directory, save_stage_models=True)
    expected_results = json.loads((fixture_directory / "results.json").read_text())
    expected_settings = json.loads((FIXTURE_DIRECTORY / "unfinished-run-format-1/settings.json").read_text())
    assert results["format_version"] == 2 and results.keys() > expected_results.keys()
    assert results["settings"].keys() > expected_settings["settings"].keys()
    for directory, stage_count in ((run_directory / "stages/1", 1), (run_directory, 2)):
        assert len(load_model(directory).heads) == stage_count and (directory / "importance.safetensors").is_file()
    assert_identical(load_model(run_directory / "stages/2"), load_model(run_directory))


def test_validation_run_reads_no_test_image(make_config, photos, tmp_path):
    for path in photos.glob("test/*/*"):
        path.write_bytes(b"")
    results = run_training(make_config("esn", validation=True, train_per_class=5), tmp_path / "run")
    assert results["settings"]["data"]["images"] == 20


def test_joint_training_has_one_stage_and_one_accuracy_per_experience(photos, backbone, tmp_path):
    config = RunConfig(method="esn", data=photos, backbone=backbone, experiences=4, first_experiences=3, joint=True)
    results = run_training(config, tmp_path / "run")
    assert results["stage_classes"] == [["ant", "bee", "cat"]] and len(results["accuracy_matrix"][0]) == 3


def test_directory_of_another_run_or_process_is_not_overwritten(make_config, photos, tmp_path):
    run_directory, config = tmp_path / "run", make_config("esn")
    results, expected_files = run_training(config, run_directory), read_files(run_directory)
    assert run_training(replace(config, data=shutil.copytree(photos, tmp_path / "moved")), run_directory) == results
    with pytest.raises(ValueError, match="epochs was 2 and is now 3"):
        run_training(replace(config, epochs=3), run_directory)
    with pytest.raises(ValueError, match="neither empty nor a run directory"):
        run_training(config, tmp_path / "backbone")
    with FileLock(tmp_path / "locked/.lock"), pytest.raises(ValueError, match="another process"):
        run_training(config, tmp_path / "locked")
    make_image("new").save(photos / "train/cat/new.png")
    with pytest.raises(ValueError, match="data was"):
        run_training(config, run_directory)
    assert read_files(run_directory) == expected_files


@pytest.mark.parametrize("corrupt_path", ["photos/train/cat/0.png", "ood/cat/0.png"])
def test_unreadable_image_creates_no_run_directory(make_config, photos, tmp_path, corrupt_path):
    ood_directory = shutil.copytree(photos / "test", tmp_path / "ood")
    (tmp_path / corrupt_path).write_bytes(b"")
    with pytest.raises(ValueError, match=f"{corrupt_path} is not a readable image"):
        run_training(make_config("muc-lwf", ood=ood_directory), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_cached_first_stage_skips_its_epochs_and_gives_the_same_result(make_config, tmp_path, monkeypatch):
    cache_directory = tmp_path / "cache"
    run_training(make_config("muc-lwf", first_experiences=1), tmp_path / "lwf", cache_directory=cache_directory)
    run_training(make_config("mas"), tmp_path / "uncached")
    head_counts = []
    monkeypatch.setattr(
        RehearsalPlugin, "before_training_epoch", lambda _, strategy: head_counts.append(len(strategy.model.heads))
    )
    run_training(make_config("mas"), tmp_path / "cached", cache_directory=cache_directory)
    assert head_counts == [2, 2]
    assert_same_run(tmp_path / "cached", tmp_path / "uncached")
    next(cache_directory.iterdir()).write_bytes(b"corrupt")
    run_training(make_config("mas"), tmp_path / "recomputed", cache_directory=cache_directory)
    assert_same_run(tmp_path / "recomputed", tmp_path / "uncached")


def test_concurrent_runs_share_a_token_cache(make_config, tmp_path):
    config = make_config("esn")
    field_names = "method", "data", "backbone", "experiences", "epochs"
    arguments = [f"--{name}={getattr(config, name)}" for name in field_names]
    command = "-m", "avalanche_esn_muc", "train", *arguments, "--cache", tmp_path / "cache"
    for process in [start_python(*command, "--out", tmp_path / name) for name in "ab"]:
        wait_for_output(process)
    run_training(config, tmp_path / "uncached")
    for name in "ab":
        assert_same_run(tmp_path / name, tmp_path / "uncached")
    assert len(list((tmp_path / "cache").rglob("*.tokens"))) == 32
