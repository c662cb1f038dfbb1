"""The `esn-muc` command."""

import csv
import re
from pathlib import Path

import pytest
from torch import nn

from avalanche_esn_muc import load_model
from avalanche_esn_muc.cli import demo, main
from avalanche_esn_muc.registry import METHODS
from tests.runs.support import ParsedPage
from tests.support import assert_identical, make_image, start_python, write_image_directory


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the command and returns its exit status, stdout and stderr."""

    def call_main(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_request:
            status = exit_request.code
        return status, *capsys.readouterr()

    return call_main


@pytest.mark.parametrize("method", METHODS)
def test_trained_run_predicts_the_directory_names(
    run_cli, photos, backbone, small_resnet, small_ridge, tmp_path, method
):
    uses_backbone = METHODS[method].uses_backbone
    options = ["--backbone", backbone, "--epochs", 80] if uses_backbone else ["--ood", photos, "--epochs", 25]
    status, stdout, _ = run_cli("train", "--method", method, "--data", photos, "--out", tmp_path / "run", *options)
    assert status == 0 and "Final accuracy 100.0%" in stdout
    status, stdout, _ = run_cli("predict", tmp_path / "run", photos / "test", photos / "train/cat/0.png")
    header, *rows = csv.reader(stdout.splitlines())
    assert (status, header, len(rows)) == (0, ["path", "label", "confidence", "stage", "known_score", "is_known"], 9)
    for path, label, confidence, stage, *_ in rows:
        assert path.split("/")[-2] == label and 0.25 < float(confidence) <= 1 and stage == "1"


def test_adapters_are_inherited_and_cannot_be_added_later(run_cli, photos, backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = "train", "--method", "esn", "--data", photos, "--backbone", backbone, "--epochs", 1, "--out"
    run_cli(*arguments, "adapted", "--adapters")
    run_cli(*arguments, "child", "--from", "adapted")
    parent_encoder, child_encoder = (load_model(name).encoder for name in ("adapted", "child"))
    assert parent_encoder.adapters[0].up.weight.any()
    assert_identical(child_encoder, parent_encoder)
    run_cli(*arguments, "frozen")
    assert "frozen has no adapters" in run_cli(*arguments, "invalid", "--from", "frozen", "--adapters")[2]


@pytest.mark.parametrize("method", ["esn", "lwf"])
def test_image_size_is_inherited_and_cannot_change(
    run_cli, photos, backbone, small_resnet, tmp_path, monkeypatch, method
):
    monkeypatch.chdir(tmp_path)
    options = ["--backbone", backbone] if method == "esn" else []
    arguments = "train", "--method", method, "--data", photos, "--epochs", 1, *options, "--out"
    run_cli(*arguments, "parent", "--image-size", 16)
    run_cli(*arguments, "child", "--from", "parent")
    assert load_model("child").preprocessing.size == (16, 16)
    assert "image size (16, 16), got 12" in run_cli(*arguments, "invalid", "--from", "parent", "--image-size", 12)[2]
    assert not (tmp_path / "invalid").exists()


def test_names_are_escaped_in_the_self_contained_report_and_in_csv(run_cli, backbone, tmp_path, monkeypatch):
    names = ["<script>alert(1)", '=SUM(1,"2")', "$x^$ & é"]
    monkeypatch.chdir(tmp_path)
    write_image_directory(tmp_path / "<b>data", names)
    run_cli("train", "--method", "esn", "--backbone", backbone, "--data", "<b>data", "--out", "run", "--epochs", 80)
    page = ParsedPage((tmp_path / "run/report.html").read_text())
    assert all(name in page.text for name in [*names, "<b>data"])
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    # Reversed labels make errors, so that the names also appear in captions and in errors.csv.
    run_cli("edit", "run", "--out", "swapped", "--rename", *names[:2], "--rename", *names[1::-1])
    assert "Accuracy 33.3%" in run_cli("evaluate", "swapped", "<b>data", "--out", "evaluation")[1]
    for directory in ("swapped", "evaluation"):
        page = ParsedPage((tmp_path / directory / "report.html").read_text())
        assert all(name in page.text for name in names) and "script" not in {tag for tag, _ in page.tags}
    assert {attributes["src"][:5] for tag, attributes in page.tags if tag == "img"} == {"data:"}
    rows = csv.DictReader((tmp_path / "evaluation/errors.csv").read_text().splitlines())
    assert {row["true_label"] for row in rows} == {names[0], f"'{names[1]}"}
    make_image(names[1]).save("@photo,1.png")
    _, row = csv.reader(run_cli("predict", "run", "@photo,1.png")[1].splitlines())
    assert row[:2] == ["'@photo,1.png", f"'{names[1]}"]


TRAIN_COMMAND = "train --data photos --out run --method"


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("", "required"),
        ("train --data photos", "--method, --out"),
        (f"{TRAIN_COMMAND} ewc", "invalid choice"),
        (f"{TRAIN_COMMAND} esn --epochs 0", "epochs must be at least 1"),
        (f"{TRAIN_COMMAND} esn --epochs two", "invalid int"),
        (f"{TRAIN_COMMAND} esn --experiences 5", "4 classes cannot be split into 5"),
        (f"{TRAIN_COMMAND} esn --backbone vit_unknown", "vit_unknown"),
        (f"{TRAIN_COMMAND} esn --backbone vit_tiny_patch16_224.unknown_tag", "unknown_tag"),
        (f"{TRAIN_COMMAND} esn --backbone no_such_network", "no_such_network"),
        (f"{TRAIN_COMMAND} esn --from photos", "not a finished run"),
        (f"{TRAIN_COMMAND} lwf --device gpu", "not a device"),
        (f"{TRAIN_COMMAND} lwf --backbone resnet18", "takes no backbone"),
        (f"{TRAIN_COMMAND} lwf --adapters", "no backbone or adapters"),
        (f"{TRAIN_COMMAND} muc-lwf", "requires --ood"),
        (f"{TRAIN_COMMAND} muc-lwf --ood missing", "missing does not exist"),
        ("train --method lwf --data missing --out run", "missing does not exist"),
        ("train --method lwf --data photos/train/cat --out run", "not in a class directory"),
        ("train --method lwf --data photos --out photos/train/cat/0.png", "0.png"),
        ("train --method lwf --data photos --out photos/run", "inside the data directory"),
        ("train --method lwf --data photos/train/cat/0.png --out run", "0.png is a file, but the data directory"),
        (f"{TRAIN_COMMAND} lwf --intensity-range 5 5", "low < high"),
        (f"{TRAIN_COMMAND} lwf --image-size 0", "image_size must be at least 1"),
        ("predict photos photos --top-k 0", "top_k must be at least 1"),
        ("evaluate photos missing --out run", "missing does not exist"),
        ("edit photos --out run --rename a b --rename a c", "two new names"),
        ("predict photos photos", "no saved model"),
        ("predict photos missing.png", "missing.png does not exist"),
    ],
)
def test_invalid_arguments_print_single_line_error(
    run_cli, photos, tmp_path, monkeypatch, command_line, expected_message
):
    monkeypatch.chdir(tmp_path)
    status, stdout, stderr = run_cli(*command_line.split())
    assert status != 0 and stdout == "" and stderr.count("\n") == 1 and expected_message in stderr
    assert not (tmp_path / "run").exists()


def test_train_prints_what_it_read_and_what_it_left_out(run_cli, photos, small_resnet, tmp_path):
    write_image_directory(photos, ["ant"], (("val", 3),))
    (photos / "train/bee/scan.dcm").write_bytes(b"")
    (photos / "test/cat/copy.png").write_bytes((photos / "train/cat/0.png").read_bytes())
    data = tmp_path / "data"
    data.mkdir()
    photos.rename(data / "lab")
    status, stdout, stderr = run_cli("train", "--method=lwf", "--epochs=1", "--data", data, "--out", tmp_path / "run")
    assert status == 0 and "forgetting not measured" in stdout
    assert stderr.splitlines()[:5] == [
        f"Read {data}: 24 training images, 8 test images",
        "Classes (4), with training + test images: ant (6 + 2), bee (6 + 2), cat (6 + 2), dog (6 + 2)",
        "Domain lab: 24 training images, 8 test images",
        "Left out 1 test images that are duplicates of training images",
        "Skipped 4 files that are hidden, of another type or outside the splits in use: "
        "lab/val/**/*.png (3), lab/train/**/*.dcm (1)",
    ]


def test_help_does_not_import_torch_numpy_or_avalanche():
    process = start_python("-X", "importtime", "-m", "avalanche_esn_muc", "train", "--help")
    stdout, imports = process.communicate()
    assert "--experiences" in stdout and not re.search(r"\b(torch|numpy|avalanche)\b", imports)


def test_demo_shows_the_plus_strategies_above_naive_training(run_cli, backbone, small_ridge, monkeypatch):
    def create_extractor():
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, demo.RESNET32_FEATURES), nn.Tanh())

    digits, ood_images = demo.load_digits(), demo._extract_ood_patches()[:20]
    digits.images, digits.target = digits.images[:200], digits.target[:200]
    monkeypatch.setattr(demo, "load_digits", lambda: digits)
    monkeypatch.setattr(demo, "_extract_ood_patches", lambda: ood_images)
    monkeypatch.setattr(demo, "TRAIN_IMAGE_COUNT", 100)
    monkeypatch.setattr(demo, "RESNET_EPOCHS", 2)
    monkeypatch.setattr(demo, "BACKBONE", backbone)
    monkeypatch.setattr(demo.ESN, "EPOCHS", 2)
    monkeypatch.setattr(demo, "create_resnet32_extractor", create_extractor)
    monkeypatch.setattr("avalanche_esn_muc.muc.model.create_resnet32_extractor", create_extractor)
    status, stdout, _ = run_cli("demo")
    accuracies = {name: float(value) for name, value in re.findall(r"^([\w-]+),.*? ([\d.]+)%", stdout, re.MULTILINE)}
    assert status == 0 and list(accuracies) == ["Naive", "MUC-LwF", "MUC-MAS", "MUCPlus", "ESN", "ESNPlus"]
    assert accuracies["MUCPlus"] > accuracies["Naive"] and accuracies["ESNPlus"] > accuracies["ESN"], accuracies


def test_predict_reports_an_unreadable_image_and_prints_the_other_rows(run_cli, photos):
    (photos / "test/ant/0.png").write_bytes(b"")
    status, stdout, stderr = run_cli("predict", Path(__file__).parents[1] / "saved/esn-format-1", photos / "test")
    assert (status, len(stdout.splitlines())) == (1, 1 + 7) and stderr.count("\n") == 1 and "ant/0.png" in stderr
