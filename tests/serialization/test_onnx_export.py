"""Exported models, run by examples/onnx/predict.py in a process that cannot import torch."""

import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import ExifTags, Image

from avalanche_esn_muc import Preprocessing, export_model, read_image, save_model
from avalanche_esn_muc.cli import main
from avalanche_esn_muc.models.confidence import get_known_threshold, predict_with_confidence
from avalanche_esn_muc.serialization.saved_models import load_model
from tests.support import (
    METHODS,
    make_benchmark,
    make_image,
    make_model,
    start_python,
    train_strategy,
    wait_for_output,
)

REPOSITORY_ROOT = Path(__file__).parents[2]
CLASS_NAMES = ["crème brûlée", 'a "b", c', "cat", "dog", "emu"]
CONSUMER_PROGRAM = """
import json, runpy, sys

class ImportBlocker:
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "onnxruntime", "numpy", "PIL"}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, ImportBlocker())
example_path, model_paths, image_paths = json.loads(sys.argv[1])
classifiers = map(runpy.run_path(example_path)["Classifier"], model_paths)
print(json.dumps([each.predict(image_paths[:1]) + each.predict(image_paths[1:]) for each in classifiers]))
"""


def write_images(directory):
    """Write one image for each step of the resizing rule."""
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    make_image("cat").save(directory / "plain.png")
    Image.fromarray(rng.integers(0, 256, (11, 23, 3), np.uint8)).save(directory / "rotated.png", exif=exif)
    Image.fromarray(rng.integers(0, 256, (13, 21, 4), np.uint8)).save(directory / "transparent.png")
    Image.fromarray(rng.integers(0, 2**16, (9, 14), np.uint16)).save(directory / "16-bit.png")
    Image.fromarray(255 * rng.random((12, 12), np.float32)).save(directory / "float.tiff")
    return sorted(map(str, directory.iterdir()))


def train_model(method):
    """Train two stages of unequal sizes that share a class. Two of the methods get other preprocessing."""
    benchmark, model = make_benchmark([[0, 3], [1, 2, 3, 4]]), make_model(method)
    if method == "muc-lwf":
        model.preprocessing = replace(model.preprocessing, resize=11, mean=(0.3, 0.4, 0.5), intensity_range=(50, 4095))
    if method == "muc-mas":
        model.preprocessing = Preprocessing(size=(10, 6), mean=(0.4,), std=(0.3,))
    train_strategy(method, benchmark, model)
    if method == "muc-mas":
        convolution = model.extractor[0]
        convolution.weight = torch.nn.Parameter(convolution.weight.sum(dim=1, keepdim=True))
    model.class_names = [*CLASS_NAMES, "a class of a later stage"]
    return model


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def models(export_directory):
    """The models by method, each exported to METHOD.onnx. ESNPlus is exported by the command."""
    torch.set_num_threads(1)
    models = {method: train_model(method) for method in METHODS}
    save_model(models["esn-plus"], export_directory / "saved")
    assert main(["export", str(export_directory / "saved"), "--out", str(export_directory / "esn-plus.onnx")]) == 0
    for method in models.keys() - {"esn-plus"}:
        export_model(models[method], export_directory / f"{method}.onnx")
    return models


@pytest.fixture(scope="module")
def onnx_predictions(models, export_directory, image_paths):
    model_paths = [str(export_directory / f"{method}.onnx") for method in models]
    arguments = json.dumps([str(REPOSITORY_ROOT / "examples/onnx/predict.py"), model_paths, image_paths])
    return dict(zip(models, json.loads(wait_for_output(start_python("-c", CONSUMER_PROGRAM, arguments))), strict=True))


@pytest.mark.parametrize("method", METHODS)
def test_onnx_runtime_gives_the_predictions_of_the_model(method, models, onnx_predictions, image_paths):
    model, rows = models[method].eval(), onnx_predictions[method]
    with torch.no_grad():
        images = torch.stack([model.eval_transform(read_image(path)) for path in image_paths])
        expected = predict_with_confidence(model, images)
    assert [row["label"] for row in rows] == [CLASS_NAMES[index] for index in expected.probabilities.argmax(dim=1)]
    assert [row["is_known"] for row in rows] == (expected.known_score >= get_known_threshold(model)).tolist()
    # ESN rounds its tokens to float16.
    tolerance = 2e-3 if method.startswith("esn") else 1e-4
    for name in ("probabilities", "known_score"):
        actual = torch.tensor([row[name] for row in rows])
        torch.testing.assert_close(actual, getattr(expected, name), atol=tolerance, rtol=tolerance)


def test_onnx_runtime_gives_the_output_of_the_predict_command(onnx_predictions, export_directory, image_paths, capsys):
    assert main(["predict", str(export_directory / "saved"), *image_paths, "--device", "cpu"]) == 0
    expected_rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    for actual, expected in zip(onnx_predictions["esn-plus"], expected_rows, strict=True):
        assert actual["label"] == expected["label"]
        assert actual["confidence"] == pytest.approx(float(expected["confidence"]), abs=2e-3)


def test_graph_has_the_documented_inputs_outputs_and_metadata(models, export_directory):
    onnx_model = onnx.load(export_directory / "muc-mas.onnx")
    shapes = {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*onnx_model.graph.input, *onnx_model.graph.output)
    }
    assert shapes == {"images": ["batch", 3, 10, 6], "probabilities": ["batch", 5], "known_score": ["batch"]}
    metadata = {entry.key: json.loads(entry.value) for entry in onnx_model.metadata_props}
    assert metadata.keys() == {"class_names", "resizing", "known_threshold"} and metadata["class_names"] == CLASS_NAMES


@pytest.mark.parametrize("method", ["esn-plus", "muc-plus"])
def test_file_contains_no_training_statistics_or_local_paths(method, models, export_directory):
    content = (export_directory / f"{method}.onnx").read_bytes()
    readout = models[method].readout
    # These define the classifier and its known score. Smaller tensors could occur in the file by chance.
    parameter_names = ("weight", "bias", "head_centering", "centre", "projection", "grand_mean")
    statistics = {
        name: value for name, value in readout.named_buffers() if value.numel() > 5 and name not in parameter_names
    }
    assert statistics and readout.weight.numpy().tobytes()[:16] in content
    for name, value in statistics.items():
        assert f"readout.{name}".encode() not in content
        assert all(value.to(dtype).numpy().tobytes() not in content for dtype in (value.dtype, torch.float32)), name
    assert str(REPOSITORY_ROOT).encode() not in content and b"site-packages" not in content


def test_export_does_not_modify_the_model(models):
    assert all(head.main.weight.requires_grad for head in models["muc-plus"].trainable_heads)


def test_untrained_model_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match="no trained stage"):
        export_model(make_model("esn"), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


def test_export_does_not_overwrite_another_kind_of_file(models, export_directory):
    with pytest.raises(ValueError, match=r"model\.json exists and is not an \.onnx file"):
        export_model(models["esn"], export_directory / "saved/model.json")
    assert load_model(export_directory / "saved").num_classes == 5


def test_missing_extra_prints_the_install_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("avalanche_esn_muc.serialization.onnx_export.find_spec", lambda _: None)
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "model.onnx")]) == 1
    assert "pip install 'avalanche-esn-muc[onnx]'" in capsys.readouterr().err
