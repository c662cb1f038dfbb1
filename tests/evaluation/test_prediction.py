"""Prediction on image files."""

import csv
import io
import os

import pytest
import torch

from avalanche_esn_muc import read_image, save_model
from avalanche_esn_muc.evaluation.prediction import BATCH_SIZE, write_predictions
from tests.support import make_model


def test_rows_match_the_models_output_on_each_single_image(photos, tmp_path):
    model = make_model("esn")
    model.add_head([0, 2])
    model.add_head([1, 3])
    model.class_names = ["a", "b", "c", "d"]
    save_model(model.eval(), tmp_path / "model")
    output_stream = io.StringIO()
    write_predictions(tmp_path / "model", [photos], output_stream, "cpu")
    rows = list(csv.DictReader(output_stream.getvalue().splitlines()))
    assert [row["path"] for row in rows] == sorted(map(str, photos.rglob("*.png"))) and len(rows) > BATCH_SIZE
    for row in rows:
        with torch.no_grad():
            confidence, class_id = model(model.eval_transform(read_image(row["path"]))[None])[0].softmax(0).max(0)
        assert (row["label"], int(row["stage"])) == ("abcd"[class_id], class_id % 2 + 1)
        assert float(row["confidence"]) == pytest.approx(float(confidence), abs=1e-4)


def test_top_k_lists_only_learned_classes_and_is_known_follows_the_threshold(photos, tmp_path, monkeypatch):
    model = make_model("esn")
    model.add_head([0, 2, 3])
    save_model(model.eval(), tmp_path / "model")
    with torch.no_grad():
        scores = model(torch.stack([model.eval_transform(read_image(path)) for path in sorted(photos.rglob("*.png"))]))
    threshold = float(scores.amax(dim=1).mean())
    monkeypatch.setattr("avalanche_esn_muc.evaluation.prediction.get_known_threshold", lambda _: threshold)
    output_stream = io.StringIO()
    write_predictions(tmp_path / "model", [photos], output_stream, "cpu", top_k=5)
    header, *rows = csv.reader(output_stream.getvalue().splitlines())
    assert header[6:] == ["label_1", "confidence_1", "label_2", "confidence_2", "label_3", "confidence_3"]
    for row, image_scores in zip(rows, scores, strict=True):
        probabilities, class_ids = image_scores.softmax(dim=0).topk(3)
        assert list(map(int, row[6::2])) == class_ids.tolist()
        assert list(map(float, row[7::2])) == pytest.approx(probabilities.tolist(), abs=2e-4)
        assert float(row[4]) == pytest.approx(float(image_scores.max()), abs=2e-4)
        assert row[5] == ("true" if image_scores.max() >= threshold else "false")


def test_file_name_that_is_not_utf8_is_escaped(photos, tmp_path):
    model = make_model("esn")
    model.add_head([0, 1])
    save_model(model, tmp_path / "model")
    path = (photos / "test/ant/0.png").rename(tmp_path / os.fsdecode(b"caf\xe9.png"))
    with (tmp_path / "rows.csv").open("w", encoding="utf-8") as output_stream:
        write_predictions(tmp_path / "model", [path], output_stream)
    assert (tmp_path / "rows.csv").read_text().splitlines()[1].startswith(rf"{tmp_path}/caf\xe9.png,")


def test_untrained_model_or_empty_directory_raises(photos, tmp_path):
    save_model(make_model("esn"), tmp_path / "model")
    with pytest.raises(ValueError, match="has no trained stage"):
        write_predictions(tmp_path / "model", [photos], io.StringIO())
    with pytest.raises(ValueError, match="model contains no images"):
        write_predictions(tmp_path / "model", [tmp_path / "model"], io.StringIO())
