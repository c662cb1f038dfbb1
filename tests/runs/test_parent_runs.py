"""Runs that continue the model of a parent run, as `--from` does."""

import shutil

import pytest
import torch

from avalanche_esn_muc import load_model
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.runner import run_training
from avalanche_esn_muc.utils.tensor_files import read_tensors, write_tensors
from tests.runs.support import FIXTURE_DIRECTORY, read_files
from tests.support import METHODS, assert_identical, write_image_directory


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scenario", ["classes", "domains"])
def test_continued_run_matches_a_single_run_over_both_directories(make_config, tmp_path, method, scenario):
    image_counts, parent_directory = (("", 5),), tmp_path / "parent"
    stage_classes = [["ant", "bee"], ["cat", "dog"] if scenario == "classes" else ["ant", "bee", "cat"]]
    for index, class_names in enumerate(stage_classes):
        write_image_directory(tmp_path / f"stage{index}", class_names, image_counts)
        domain_name = "" if scenario == "classes" else f"domain{index}"
        write_image_directory(tmp_path / "combined" / domain_name, class_names, image_counts)
    run_training(make_config(method, data=tmp_path / "combined", seed=5), tmp_path / "single")
    run_training(make_config(method, data=tmp_path / "stage0", seed=5, experiences=1), parent_directory)
    shutil.rmtree(tmp_path / "stage0")
    parent_files, ood = read_files(parent_directory), make_config(method).ood
    config = RunConfig(method=method, data=tmp_path / "stage1", ood=ood, parent_run_directory=parent_directory)
    run_training(config, tmp_path / "child")
    actual, expected = load_model(tmp_path / "child"), load_model(tmp_path / "single")
    assert_identical(actual, expected)
    assert actual.class_names == expected.class_names and read_files(parent_directory) == parent_files


def test_test_images_of_the_parents_classes_are_evaluated(make_config, photos, tmp_path):
    parent_data = write_image_directory(tmp_path / "parent-data", ["emu", "fox"])
    run_training(make_config("esn", data=parent_data, experiences=1), tmp_path / "parent")
    write_image_directory(photos, ["emu"], (("test", 2),))
    config = make_config("esn", parent_run_directory=tmp_path / "parent", experiences=1)
    assert len(run_training(config, tmp_path / "child")["accuracy_matrix"][0]) == 2


def test_parent_with_another_method_or_in_the_output_directory_raises(make_config, tmp_path):
    parent_directory = tmp_path / "parent"
    run_training(make_config("lwf"), parent_directory)
    with pytest.raises(ValueError, match="has method lwf, got mas"):
        run_training(make_config("mas", parent_run_directory=parent_directory), tmp_path / "child")
    with pytest.raises(ValueError, match="different settings"):
        run_training(make_config("lwf", parent_run_directory=parent_directory), parent_directory)


def test_format_1_parent_passes_on_its_classes_seed_and_importance(make_config, tmp_path):
    parent_directory = FIXTURE_DIRECTORY / "run-format-1"
    parent_importance, _ = read_tensors(parent_directory / "importance.safetensors")
    zeroed_directory = shutil.copytree(parent_directory, tmp_path / "zeroed")
    write_tensors(
        zeroed_directory / "importance.safetensors",
        {name: torch.zeros_like(value) for name, value in parent_importance.items()},
    )

    def continue_run(directory):
        # With no penalty, the weights do not depend on the importance, so both runs add the same increments.
        strategy_settings = {"strength": 0, "side_epochs": 2}
        config = make_config("muc-mas", parent_run_directory=directory, strategy_settings=strategy_settings)
        output_directory = tmp_path / f"child-of-{directory.name}"
        return run_training(config, output_directory), read_tensors(output_directory / "importance.safetensors")[0]

    (results, importance), (_, increments) = continue_run(parent_directory), continue_run(zeroed_directory)
    assert results["stage_classes"] == [["emu", "fox"], ["ant", "bee"], ["cat", "dog"]]
    assert results["settings"]["seed"] == 7 and results["final_forgetting"] is None
    assert all(increment.sum() > 0 for increment in increments.values())
    torch.testing.assert_close(
        importance, {name: value + increments[name] for name, value in parent_importance.items()}
    )
