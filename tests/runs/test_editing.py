"""Removal and renaming of classes."""

import pytest
import torch

from avalanche_esn_muc import ESNDERModel, ESNVPTModel, edit_run, evaluate_run, load_model, save_model
from avalanche_esn_muc.registry import METHODS
from avalanche_esn_muc.runs.directory import read_results
from avalanche_esn_muc.runs.runner import run_training
from tests.runs.support import FIXTURE_DIRECTORY, read_files
from tests.support import SIZE, assert_identical, make_model, make_tiny_vit, write_image_directory


@pytest.fixture(autouse=True)
def skip_reports(monkeypatch):
    monkeypatch.setattr("avalanche_esn_muc.runs.runner.render_report", lambda results: "")
    monkeypatch.setattr("avalanche_esn_muc.runs.evaluation.render_evaluation_report", lambda *arguments: "")


@pytest.mark.parametrize("method", METHODS)
def test_edited_run_evaluates_and_continues_with_unchanged_ids(make_config, photos, tmp_path, method):
    parent, edited = tmp_path / "parent", tmp_path / "edited"
    write_image_directory(photos, ["emu", "fox"])
    run_training(make_config(method, experiences=3), parent)
    parent_files = read_files(parent)
    # The first stage loses both classes, and the last stage loses the highest id.
    assert edit_run(parent, edited, remove=["ant", "bee", "fox"], rename={"dog": "wolf"}) == ["cat", "wolf", "emu"]
    assert read_files(parent) == parent_files
    assert {path.name for path in parent.glob("importance*")} == {path.name for path in edited.glob("importance*")}
    results, model = read_results(edited), load_model(edited)
    assert results["stage_classes"] == [["cat", "wolf"], ["emu"]] and results["final_accuracy"] is None
    assert "per_class_accuracy" not in results and [head.class_ids for head in model.stages] == [[2, 3], [4]]
    assert all(b'"fox"' not in content for content in read_files(edited).values())
    assert model.has_readout == method.endswith("plus")
    if model.has_readout:
        assert model.readout.class_ids.tolist() == [2, 3, 4] and len(model.readout.means) == 3
    evaluation = evaluate_run(edited, photos, tmp_path / "evaluation")
    assert {label for row in evaluation["confusion_counts"].values() for label in row} <= {"cat", "wolf", "emu"}
    data = write_image_directory(tmp_path / "more", ["ant", "wolf"])
    run_training(make_config(method, data=data, experiences=1, parent_run_directory=edited), tmp_path / "child")
    child = load_model(tmp_path / "child")
    assert child.class_names == ["", "", "cat", "wolf", "emu", "", "ant"] and child.stages[-1].class_ids == [3, 6]
    with pytest.raises(ValueError, match="different settings"):
        run_training(make_config(method, experiences=3, parent_run_directory=parent), edited)


MODEL_FACTORIES = {
    "esn": lambda: make_model("esn"),
    "shared block": lambda: make_model("esn", share_block=True),
    "vpt": lambda: ESNVPTModel(make_tiny_vit(), precision="float32"),
    "der": lambda: ESNDERModel(make_tiny_vit(), precision="float32"),
}


@pytest.mark.parametrize("kind", MODEL_FACTORIES)
def test_remaining_classes_of_an_unnamed_model_keep_their_logits(kind, tmp_path):
    model = MODEL_FACTORIES[kind]()
    for class_ids in ([0, 1, 2], [1], [1, 3, 4]):
        model.add_head(class_ids)
    save_model(model.eval(), tmp_path / "model")
    assert edit_run(tmp_path / "model", tmp_path / "edited", remove=["1"]) == ["0", "2", "3", "4"]
    images = torch.randn(5, 3, SIZE, SIZE)
    logits, prediction = model.predict(images).logits, load_model(tmp_path / "edited").predict(images)
    torch.testing.assert_close(prediction.logits, torch.stack([logits[:, 0, [0, 2]], logits[:, 2, 1:]], dim=1))
    assert not prediction.scores.softmax(dim=1)[:, 1].any()


def test_format_1_run_keeps_the_main_and_side_rows_of_the_other_classes(small_resnet, tmp_path):
    model = load_model(FIXTURE_DIRECTORY / "run-format-1")
    edit_run(FIXTURE_DIRECTORY / "run-format-1", tmp_path / "edited", remove=model.class_names[:1])
    features = torch.randn(5, model.feature_dim)
    actual = load_model(tmp_path / "edited").stages[0](features)
    torch.testing.assert_close(actual, model.stages[0](features)[:, :, 1:])


def test_format_1_readout_loses_the_statistics_of_a_removed_class(tmp_path):
    names = load_model(FIXTURE_DIRECTORY / "esn-plus-format-1").class_names
    edit_run(FIXTURE_DIRECTORY / "esn-plus-format-1", tmp_path / "edited", remove=names[1:2])
    readout = load_model(tmp_path / "edited").readout
    assert readout.class_ids.tolist() == [0, 2, 3] and not hasattr(readout, "sums")


def test_rename_swaps_names_and_changes_no_weight(tmp_path):
    source = FIXTURE_DIRECTORY / "esn-plus-format-1"
    assert edit_run(source, tmp_path, rename={"ant": "bee", "bee": "ant"}) == ["bee", "ant", "cat", "dog"]
    assert_identical(load_model(tmp_path), load_model(source))


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        ({}, "there is no edit"),
        ({"remove": "ant"}, "got the string 'ant'"),
        ({"remove": ["yak"]}, "no classes named 'yak'; its classes are ant, bee"),
        ({"remove": ["ant", "bee", "cat", "dog"]}, "at least one class must remain"),
        ({"remove": ["ant"], "rename": {"ant": "yak"}}, "both removed and renamed"),
        ({"rename": {"ant": "bee"}}, "two classes would have the name 'bee'"),
        ({"rename": {"ant": " "}}, "must not be blank"),
    ],
)
def test_invalid_edit_raises_and_writes_nothing(edit, expected_message, tmp_path):
    with pytest.raises(ValueError, match=expected_message):
        edit_run(FIXTURE_DIRECTORY / "esn-format-1", tmp_path / "edited", **edit)
    assert not list(tmp_path.iterdir())


def test_output_directory_with_content_is_rejected(photos):
    with pytest.raises(ValueError, match="not an empty directory"):
        edit_run(FIXTURE_DIRECTORY / "esn-format-1", photos, remove=["ant"])
