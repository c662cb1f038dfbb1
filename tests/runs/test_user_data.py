"""Runs on a user's directory: test splits, fingerprints, pixel ranges and the comparison with the parent."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_esn_muc import load_model, read_image
from avalanche_esn_muc.benchmarks import SplitImageFolder
from avalanche_esn_muc.benchmarks.splits import list_sources, list_train_sources
from avalanche_esn_muc.evaluation.prediction import write_predictions
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.resolution import resolve_run
from avalanche_esn_muc.runs.runner import run_training
from tests.runs.support import FIXTURE_DIRECTORY
from tests.support import assert_identical, make_image, write_image_directory


@pytest.fixture
def train(make_config, tmp_path):
    """Return a function that trains one stage into `tmp_path / name`."""

    def train_stage(name, data, parent_name=None, method="lwf", **fields):
        parent_directory = parent_name and tmp_path / parent_name
        config = make_config(method, data=data, experiences=1, parent_run_directory=parent_directory, **fields)
        return run_training(config, tmp_path / name)

    return train_stage


def measure_accuracy(run_directory, class_directory):
    model = load_model(run_directory)
    images = torch.stack([model.eval_transform(read_image(path)) for path in class_directory.iterdir()])
    return float((model(images).argmax(dim=1) == model.class_names.index(class_directory.name)).double().mean())


def resolve_data(data, **fields):
    return resolve_run(RunConfig(method="lwf", data=data, **fields))


def test_forgetting_is_the_loss_on_old_test_images_relative_to_the_parent(train, photos, tmp_path):
    assert train("parent", photos, method="esn-plus", epochs=10)["final_forgetting"] is None
    new_data = write_image_directory(tmp_path / "new", ["emu", "fox"])
    assert train("unmeasured", new_data, "parent", "esn-plus", epochs=1)["final_forgetting"] is None
    shutil.copytree(photos / "test", new_data / "test", dirs_exist_ok=True)
    # The new head takes over the images of an old class that looks like one of its classes.
    for index in range(30):
        make_image("ant", 500 + index).save(new_data / f"train/emu/{index}.png")
    results = train("child", new_data, "parent", "esn-plus", epochs=10)
    before, after = (
        {path.name: measure_accuracy(tmp_path / name, path) for path in (data / "test").iterdir()}
        for name, data in (("parent", photos), ("child", new_data))
    )
    assert (results["parent"]["per_class_accuracy"], results["per_class_accuracy"]) == (before, after)
    expected = np.mean([before[name] - after[name] for name in before])
    assert expected > 0 and results["final_forgetting"] == pytest.approx(expected)


def test_retrained_class_counts_as_old_only_with_the_parents_test_images(train, photos, tmp_path):
    train("parent", photos)
    new_data = write_image_directory(tmp_path / "new", ["ant", "bee"], first_index=500)
    results = train("new-domain", new_data, "parent")
    assert results["final_forgetting"] is None and list(results["parent"]["per_class_accuracy"]) == ["ant", "bee"]
    shutil.copytree(photos / "test/ant", new_data / "test/ant/old")
    assert train("grown", new_data, "parent")["parent"]["old_image_count"] == 4


def test_side_of_an_image_does_not_depend_on_other_files_or_on_the_childs_seed(train, tmp_path):
    data = write_image_directory(tmp_path / "data", "ab", (("", 25),))
    train("parent", data, seed=3, epochs=1)
    splits = resolve_data(data, seed=3).splits
    old_sources, old_train_sources = set(list_sources(splits)), set(list_train_sources(splits))
    for name in "abc":
        write_image_directory(data / name, ["0-new"], (("", 25),), first_index=100 * ord(name))
    grown = resolve_data(data, seed=4, parent_run_directory=tmp_path / "parent")
    assert set(list_train_sources(grown.splits)) & old_sources == old_train_sources != old_sources


@pytest.mark.parametrize("seed", range(12))
def test_tiny_classes_have_training_images_and_their_stage_has_test_images(tmp_path, seed):
    write_image_directory(write_image_directory(tmp_path, "a", (("", 1),)), "b", (("", 2),))
    (split,) = resolve_data(tmp_path, seed=seed).splits
    assert [len(split.train["a"]), len(split.train["b"]), len(split.test["b"])] == [1, 1, 1]


def test_copied_test_directory_is_rejected_except_under_a_papers_protocol(photos):
    shutil.rmtree(photos / "test")
    shutil.copytree(photos / "train", photos / "test")
    with pytest.raises(ValueError, match=r"all 24 test images .* are duplicates"):
        resolve_data(photos)
    run = resolve_data(photos, paper_protocol=True)
    assert (run.settings["data"]["images"], run.config.flip) == (48, True)


def test_image_replaced_by_another_of_the_same_size_is_detected(train, photos):
    make_image("cat", 50).save(photos / "train/cat/extra.bmp")
    train("run", photos)
    make_image("cat", 51).save(photos / "train/cat/extra.bmp")
    with pytest.raises(ValueError, match="data was"):
        train("run", photos)


@pytest.mark.parametrize(("known_name", "new_name"), [("emu", "Emu"), ("fox", "fox ")])
def test_other_spelling_of_a_parents_class_requires_exact_class_names(tmp_path, known_name, new_name):
    data, parent_directory = write_image_directory(tmp_path, [new_name, "gnu"]), FIXTURE_DIRECTORY / "run-format-1"
    config = RunConfig(method="muc-mas", data=data, ood=data / "test", parent_run_directory=parent_directory)
    with pytest.raises(ValueError, match=f"rename the directory '{new_name}' to '{known_name}'"):
        resolve_run(config)
    assert list(resolve_run(replace(config, exact_class_names=True)).splits[0].train) == [new_name, "gnu"]


def test_mirroring_is_off_unless_this_run_or_its_parent_requests_it(train, photos, tmp_path):
    train("default", photos)
    train("mirrored", photos, flip=True)
    train("child", photos, "mirrored")
    flips = [load_model(tmp_path / name).preprocessing.flip for name in ("default", "mirrored", "child")]
    assert flips == [False, True, True]


@pytest.mark.parametrize("method", ["esn-plus", "muc-plus"])
def test_plus_method_continues_with_one_class(train, photos, tmp_path, method):
    new_data = write_image_directory(tmp_path / "new", ["emu"])
    with pytest.raises(ValueError, match="contains one class"):
        train("first", new_data, method=method)
    train("parent", photos, method=method, epochs=10)
    assert train("child", new_data, "parent", method=method)["per_class_accuracy"] == {"emu": 1}


def convert_directory(source, destination, convert_levels):
    for path in source.rglob("*.png"):
        target = destination / path.relative_to(source).with_suffix(".tif")
        target.parent.mkdir(parents=True, exist_ok=True)
        levels = np.array(read_image(path).convert("L"))
        levels[0, :2] = 0, 255
        Image.fromarray(convert_levels(levels)).save(target)
    return destination


HIGH_DEPTH_ENCODINGS = {
    "12-bit": (lambda levels: levels.astype(np.uint16) * 16, (0, 4095)),
    "float": (lambda levels: levels.astype(np.float32) / 255, (0, 1)),
    "signed": (lambda levels: levels.astype(np.int32) * 10 - 1000, (-1000, 1550)),
}


@pytest.mark.parametrize("encoding", HIGH_DEPTH_ENCODINGS)
def test_high_depth_images_train_and_predict_like_their_8_bit_versions(train, photos, tmp_path, encoding):
    convert_levels, expected_range = HIGH_DEPTH_ENCODINGS[encoding]
    rows = []
    for name, convert in (("reference", np.asarray), ("high-depth", convert_levels)):
        data, output_stream = convert_directory(photos, tmp_path / f"{name}-data", convert), io.StringIO()
        train(name, data)
        write_predictions(tmp_path / name, [data / "test"], output_stream)
        rows.append([line.partition(",")[2] for line in output_stream.getvalue().splitlines()])
    model = load_model(tmp_path / "high-depth")
    assert model.preprocessing.intensity_range == expected_range and rows[0] == rows[1]
    assert_identical(model, load_model(tmp_path / "reference"))
    with pytest.raises(ValueError, match=r"values in .* intensity_range="):
        SplitImageFolder(dataset_root=data)
    image = SplitImageFolder(dataset_root=data, eval_transform=model.eval_transform).test_stream[0].dataset[0][0]
    assert image.equal(model.eval_transform(read_image(tmp_path / "reference-data/test/ant/0.tif")))
    other_data = convert_directory(photos, tmp_path / "16-bit", lambda levels: levels.astype(np.uint16) * 257)
    with pytest.raises(ValueError, match=r"values in \[0, 65535\] exceed"):
        train("child", other_data, "high-depth")
    with pytest.raises(ValueError, match=r"0.tif: pixel values in \[0, 65535\] exceed"):
        write_predictions(tmp_path / "high-depth", [other_data / "test/ant/0.tif"], io.StringIO())


def test_images_on_different_scales_require_an_explicit_range(photos, tmp_path):
    data = convert_directory(photos, tmp_path / "data", HIGH_DEPTH_ENCODINGS["float"][0])
    Image.fromarray(np.float32([[0, 60000]])).save(data / "train/ant/outlier.tif")
    with pytest.raises(ValueError, match=r"32 of 33 .* \[0, 1\].* --intensity-range"):
        resolve_data(data)
    assert resolve_data(data, intensity_range=(0, 1)).intensity_range == (0, 1)


def test_format_1_directory_keeps_its_layout_rule_split_and_mirroring(tmp_path):
    for name in ("garden", "kitchen"):
        write_image_directory(tmp_path / name, ["cat", "dog"], (("", 5),))
    run = resolve_run(RunConfig(method="lwf", data=tmp_path), format_version=1)
    assert run.config.flip and len(run.splits) == 2
    test_names = [path.name for sources in run.splits[0].test.values() for path in sources]
    assert test_names == ["4.png", "3.png"]
    stored = json.loads((FIXTURE_DIRECTORY / "unfinished-run-format-1/settings.json").read_text())["settings"]
    assert run.settings.keys() == stored.keys()
