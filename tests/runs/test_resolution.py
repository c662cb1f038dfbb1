"""The method registry, and the resolution of a config."""

import os
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path

import pytest

from avalanche_esn_muc import MUCLwF, load_model, registry
from avalanche_esn_muc.cli import main
from avalanche_esn_muc.runs.config import DATASET_NAMES, RunConfig
from avalanche_esn_muc.runs.directory import read_results
from avalanche_esn_muc.runs.resolution import resolve_run
from avalanche_esn_muc.runs.runner import run_training
from tests.support import write_image_directory


class ThreeEpochLwF(MUCLwF):
    EPOCHS = 3


def test_one_registry_entry_adds_a_method_to_the_command_line(photos, tmp_path, monkeypatch, small_resnet):
    method_spec = replace(registry.METHODS["lwf"], strategy_path=f"{__name__}:ThreeEpochLwF")
    monkeypatch.setitem(registry.METHODS, "short-lwf", method_spec)
    assert main(["train", "--method=short-lwf", f"--data={photos}", f"--out={tmp_path / 'run'}"]) == 0
    settings = read_results(tmp_path / "run")["settings"]
    assert (settings["method"], settings["epochs"]) == ("short-lwf", 3)
    assert load_model(tmp_path / "run").class_names == ["ant", "bee", "cat", "dog"]


@pytest.mark.parametrize("method", registry.METHODS)
def test_dataset_defaults_refer_to_known_datasets_and_fields(method):
    dataset_defaults = registry.METHODS[method].dataset_defaults
    assert dataset_defaults.keys() <= set(DATASET_NAMES)
    for defaults in dataset_defaults.values():
        assert defaults.keys() <= {field.name for field in fields(RunConfig)}


@pytest.mark.parametrize(
    ("method", "expected_epochs", "expected_ood_count"),
    [("esn", 30, 0), ("muc-lwf", 200, 8), ("muc-plus", 50, 8), ("mas", 200, 0)],
)
def test_unset_fields_take_the_methods_defaults(photos, method, expected_epochs, expected_ood_count):
    run = resolve_run(RunConfig(method=method, data=photos, ood=photos / "test"))
    assert (run.config.epochs, run.seed, run.config.precision) == (expected_epochs, 0, "auto")
    assert (len(run.splits), len(run.ood_sources)) == (1, expected_ood_count)
    assert (run.settings["ood"] is None) == (expected_ood_count == 0)


def test_every_config_field_is_stored(photos):
    assert len(resolve_run(RunConfig(method="lwf", data=photos)).settings) == len(fields(RunConfig))


def test_run_opens_each_image_file_once_before_training(photos, monkeypatch):
    open_file, open_counts = Path.open, Counter()

    def record_open(path, *arguments, **options):
        open_counts[path] += 1
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", record_open)
    resolve_run(RunConfig(method="lwf", data=photos))
    assert open_counts == Counter(photos.rglob("*.png"))


def test_run_lists_each_image_directory_once(make_config, photos, tmp_path, monkeypatch):
    ood_directory = write_image_directory(tmp_path / "ood", ["emu"], (("", 4),))
    scandir, scan_counts = os.scandir, Counter()

    def record_scan(path):
        scan_counts[str(path)] += 1
        return scandir(path)

    monkeypatch.setattr(os, "scandir", record_scan)
    run_training(make_config("muc-lwf", ood=ood_directory), tmp_path / "run", cache_directory=tmp_path / "cache")
    assert scan_counts[str(ood_directory / "emu")] == scan_counts[str(photos / "train/cat")] == 1
