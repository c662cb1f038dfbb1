"""Scoring of a saved model, and the reports."""

import csv
import io
import json
import shutil

import pytest

from avalanche_esn_muc import edit_run, evaluate_run, write_predictions
from avalanche_esn_muc.runs.runner import run_training
from tests.runs.support import FIXTURE_DIRECTORY, ParsedPage, read_files
from tests.support import write_image_directory

MODEL_DIRECTORY = FIXTURE_DIRECTORY / "esn-plus-format-1"


def read_report(directory):
    return ParsedPage((directory / "report.html").read_text())


def test_outputs_match_a_count_of_the_rows_of_predict(photos, tmp_path):
    write_image_directory(photos, ["yak"])
    (photos / "test/ant/0.png").rename(photos / "test/bee/mislabeled.png")
    output_stream = io.StringIO()
    write_predictions(MODEL_DIRECTORY, [photos / "test"], output_stream)
    rows = list(csv.DictReader(output_stream.getvalue().splitlines()))
    pairs = [(row["path"].split("/")[-2], row["label"]) for row in rows]
    evaluation = evaluate_run(MODEL_DIRECTORY, photos, tmp_path / "out")
    assert evaluation == json.loads((tmp_path / "out/evaluation.json").read_text())
    correct_count = sum(target == label for target, label in pairs)
    assert (evaluation["accuracy"], evaluation["learned"]["accuracy"]) == (correct_count / 10, correct_count / 8)
    assert evaluation["unknown"]["class_names"] == ["yak"] and 0 < correct_count < 8
    names = evaluation["class_names"]
    for name, matrix_row in zip(names, evaluation["confusion_matrix"], strict=True):
        labels = [label for target, label in pairs if target == name]
        assert matrix_row == [labels.count(label) / len(labels) for label in names]
        assert evaluation["per_class_accuracy"][name] == labels.count(name) / len(labels)
    errors = list(csv.DictReader((tmp_path / "out/errors.csv").read_text().splitlines()))
    expected = [
        row | {"true_label": target} for row, (target, label) in zip(rows, pairs, strict=True) if target != label
    ]
    assert sorted(errors, key=lambda row: row["path"]) == expected
    assert errors == sorted(errors, key=lambda row: -float(row["confidence"]))
    page = read_report(tmp_path / "out")
    assert sum(tag == "figure" for tag, _ in page.tags) == len(errors) and "lacks their classes: yak" in page.text


def test_directory_without_a_test_split_is_scored_whole(photos, tmp_path):
    assert evaluate_run(MODEL_DIRECTORY, photos / "train", tmp_path / "out")["image_count"] == 24
    shutil.rmtree(photos / "test")
    assert evaluate_run(MODEL_DIRECTORY, photos, tmp_path / "out")["image_count"] == 24


@pytest.mark.parametrize("method", ["esn-plus", "muc-plus"])
def test_run_and_evaluation_agree_on_calibration_and_on_the_parent(make_config, photos, tmp_path, method):
    run_training(make_config(method, experiences=1), tmp_path / "parent")
    data = write_image_directory(tmp_path / "more", ["emu", "fox"])
    shutil.copytree(photos / "test", data / "test", dirs_exist_ok=True)
    config = make_config(method, data=data, experiences=1, parent_run_directory=tmp_path / "parent")
    results = run_training(config, tmp_path / "child")
    evaluation = evaluate_run(tmp_path / "child", data, tmp_path / "out")
    assert evaluation["expected_calibration_error"] == pytest.approx(results["expected_calibration_error"], abs=1e-2)
    assert evaluation["confusion_counts"] == results["confusion_counts"]
    assert evaluation["parent"]["confusion_counts"] == results["parent"]["confusion_counts"]
    for heading in ("Accuracy by class", "Most confused pairs", "Reliability", "Change from the parent"):
        assert all(heading in read_report(tmp_path / name).text for name in ("child", "out"))
    parent_text = read_report(tmp_path / "parent").text
    assert not any(heading in parent_text for heading in ("Accuracy curve", "Accuracy matrix", "Energy histograms"))
    assert b"image/jpeg" not in (tmp_path / "child/report.html").read_bytes()
    # Another model at the parent's path is not used.
    (tmp_path / "parent").rename(tmp_path / "moved")
    shutil.copytree(MODEL_DIRECTORY, tmp_path / "parent")
    assert evaluate_run(tmp_path / "child", data, tmp_path / "out")["parent"] is None
    comparison = evaluate_run(tmp_path / "child", data, tmp_path / "out", parent_directory=tmp_path / "moved")["parent"]
    assert comparison == evaluation["parent"] | {"name": "moved"}


def test_renamed_class_is_compared_with_its_old_name_in_the_parent(small_resnet, tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY / "run-format-1", tmp_path / "parent")
    edit_run(tmp_path / "parent", tmp_path / "edited", rename={"emu": "yak"})
    data = write_image_directory(tmp_path / "data", ["fox", "yak"])
    evaluation = evaluate_run(tmp_path / "edited", data, tmp_path / "out")
    assert evaluation["parent"]["confusion_counts"] == evaluation["confusion_counts"]


def test_invalid_input_raises_and_changes_no_file(photos, tmp_path):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "run-format-1", tmp_path / "run")
    other_data = write_image_directory(tmp_path / "other", ["yak"])
    (tmp_path / "errors.csv").write_text("unrelated")
    (photos / "test/ant/0.png").write_bytes(b"")
    expected_files = read_files(tmp_path)
    for data, output_directory, expected_message in [
        (photos, run_directory, "run directory"),
        (photos, photos / "out", "inside the data directory"),
        (photos, tmp_path, "errors.csv exists"),
        (other_data, tmp_path / "out", "has the classes yak, but the model has ant"),
        (photos, tmp_path / "out", "ant/0.png"),
    ]:
        with pytest.raises(ValueError, match=expected_message):
            evaluate_run(MODEL_DIRECTORY, data, output_directory)
    assert read_files(tmp_path) == expected_files
