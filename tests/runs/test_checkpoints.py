"""Resuming an interrupted run."""

import shutil
import signal
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.optim import SGD, Adam, RMSprop

from avalanche_esn_muc import RehearsalPlugin, load_model
from avalanche_esn_muc.esn.encoder import Encoder
from avalanche_esn_muc.runs import checkpoints
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.runner import run_training
from avalanche_esn_muc.utils.tensor_files import read_tensors, write_tensors
from tests.runs.support import FIXTURE_DIRECTORY, assert_same_run
from tests.support import METHODS, assert_identical, make_model, make_nc_benchmark, make_strategy, start_python

CHECKPOINT_FILENAMES = ("epoch.safetensors", "stage.safetensors")


@pytest.fixture(autouse=True)
def skip_report_rendering(monkeypatch):
    """The report is still written. Its charts take longer than these runs, and other files test them."""
    monkeypatch.setattr("avalanche_esn_muc.runs.runner.render_report", lambda results: "")


def interrupt_after_checkpoint(monkeypatch, stage_count, epoch_count):
    """Raise `KeyboardInterrupt` once the checkpoint of the given stage and epoch is written."""

    def write_and_interrupt(path, tensors, metadata):
        write_tensors(path, tensors, metadata)
        if (metadata.get("stages"), metadata.get("epochs")) == (stage_count, epoch_count):
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "write_tensors", write_and_interrupt)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), OSError(28, "No space left on device")], ids=["interrupt", "disk full"]
)
def test_run_that_fails_once_at_each_write_matches_uninterrupted_run(make_config, tmp_path, monkeypatch, method, error):
    run_training(make_config(method), tmp_path / "uninterrupted")
    rename, written_names, failed_writes = Path.replace, [], set()

    def fail_first_attempt(source, target):
        # Each attempt writes one more checkpoint than the previous one. Each output file also fails once.
        write_id = target.name, sum(name in CHECKPOINT_FILENAMES for name in written_names)
        if target.name != "settings.json" and write_id not in failed_writes:
            failed_writes.add(write_id)
            raise error
        written_names.append(target.name)
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", fail_first_attempt)
    while not (tmp_path / "resumed/results.json").exists():
        try:
            run_training(make_config(method), tmp_path / "resumed")
        except type(error) as raised_error:
            assert raised_error is error and not list((tmp_path / "resumed").rglob("*.partial"))
    assert len(failed_writes) >= 10 and written_names.count("epoch.safetensors") == 4
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


KILL_AT_FOURTH_EPOCH_SCRIPT = """
import os, signal, sys
from itertools import count
from pathlib import Path
from avalanche_esn_muc.cli import main
rename, epoch_numbers = Path.replace, count(1)
def kill_on_rename(source, target):
    if target.name == "epoch.safetensors" and next(epoch_numbers) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(source, target)
Path.replace = kill_on_rename
main(sys.argv[1:])
"""


def test_run_resumes_after_sigkill(photos, backbone, tmp_path):
    fields = {"method": "esn", "data": photos, "backbone": backbone, "experiences": 2, "epochs": 2}
    arguments = [f"--{name}={value}" for name, value in fields.items()]
    process = start_python("-c", KILL_AT_FOURTH_EPOCH_SCRIPT, "train", *arguments, "--out", tmp_path / "resumed")
    process.communicate()
    assert process.returncode == -signal.SIGKILL and list((tmp_path / "resumed").rglob("*.partial"))
    for name in ("resumed", "uninterrupted"):
        run_training(RunConfig(**fields), tmp_path / name)
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert not list((tmp_path / "resumed").rglob("*.partial"))


VARIANTS = {
    "exemplars": {"method": "muc-mas", "strategy_settings": {"exemplars": 4, "side_epochs": 2}},
    "one stage": {"method": "muc-lwf", "strategy_settings": {"one_stage": True}},
    "shared block": {"method": "esn", "model_settings": {"share_block": True}},
    "vpt": {"method": "esn", "model_settings": {"kind": "esn-vpt"}, "strategy_settings": {"views": None}},
    "der": {"method": "esn", "model_settings": {"kind": "esn-der"}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_resumed_variant_matches_uninterrupted_run(make_config, tmp_path, monkeypatch, variant):
    config = make_config(**VARIANTS[variant])
    run_training(config, tmp_path / "uninterrupted")
    interrupt_after_checkpoint(monkeypatch, stage_count=2, epoch_count=1)
    with pytest.raises(KeyboardInterrupt):
        run_training(config, tmp_path / "resumed")
    run_training(config, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


class StepCountingSGD(SGD):
    """Divide each gradient by a step count that the state holds as a Python integer."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["step_count"] = state.get("step_count", 0) + 1
                parameter.grad /= state["step_count"]
        super().step()


OPTIMIZERS = {
    "adam": partial(Adam, amsgrad=True),
    "fused adam": partial(Adam, fused=True),
    "rmsprop": partial(RMSprop, momentum=0.5),
    "integer state": StepCountingSGD,
}


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_checkpoint_restores_the_state_of_any_optimizer(tmp_path, monkeypatch, optimizer_name):
    def train_first_stage(checkpoint_directory):
        model = make_model("muc-lwf")
        optimizer = OPTIMIZERS[optimizer_name](model.parameters(), lr=0.01)
        plugins = [checkpoints.CheckpointPlugin(checkpoint_directory)]
        strategy = make_strategy("muc-lwf", model, optimizer=optimizer, train_epochs=3, plugins=plugins)
        strategy.train(make_nc_benchmark().train_stream[0])
        return model

    expected = train_first_stage(tmp_path / "uninterrupted")
    interrupt_after_checkpoint(monkeypatch, stage_count=1, epoch_count=1)
    with pytest.raises(KeyboardInterrupt):
        train_first_stage(tmp_path / "resumed")
    assert_identical(train_first_stage(tmp_path / "resumed"), expected)


def test_unfinished_format_1_run_resumes_with_its_momentum_and_importance(make_config, photos, tmp_path, monkeypatch):
    """Version 0.1.0 wrote both fixtures: one stopped after the first epoch of stage 2, and one ran to the end."""
    for path in list(photos.rglob("*.png")):
        # The stored fingerprint includes file sizes, which for PNG depend on the version of zlib.
        with Image.open(path) as image:
            image.save(path.with_suffix(".bmp"))
        path.unlink()
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "unfinished-run-format-1", tmp_path / "run")
    epoch_indices = []
    monkeypatch.setattr(
        RehearsalPlugin,
        "before_training_epoch",
        lambda _, strategy: epoch_indices.append(strategy.clock.train_exp_epochs),
    )
    run_training(make_config("muc-mas", precision="float32"), run_directory, device="cpu")
    assert epoch_indices == [1]
    actual, expected = (
        (load_model(directory).state_dict(), read_tensors(directory / "importance.safetensors")[0])
        for directory in (run_directory, FIXTURE_DIRECTORY / "unfinished-run-format-1-expected")
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("filename", CHECKPOINT_FILENAMES)
def test_truncated_checkpoint_is_recomputed(make_config, tmp_path, monkeypatch, caplog, filename):
    config = make_config("mas")
    run_training(config, tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_checkpoint(patch, stage_count=2, epoch_count=1)
        run_training(config, tmp_path / "resumed")
    path = tmp_path / "resumed/checkpoints" / filename
    path.write_bytes(path.read_bytes()[:100])
    run_training(config, tmp_path / "resumed")
    assert f"{path} is corrupt" in caplog.text
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_run_is_not_finished_until_its_checkpoints_are_deleted(make_config, tmp_path, monkeypatch):
    def delete_partially(directory):
        (directory / "stage.safetensors").unlink()
        raise KeyboardInterrupt

    config, run_directory = make_config("esn"), tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", delete_partially)
        run_training(config, run_directory)
    assert not (run_directory / "results.json").exists()
    monkeypatch.delattr(Encoder, "forward")
    results = run_training(config, run_directory)
    assert not (run_directory / "checkpoints").exists()
    (run_directory / "checkpoints").mkdir()
    assert run_training(config, run_directory) == results and not (run_directory / "checkpoints").exists()


@pytest.mark.parametrize("batch_index", [1, 3, 5])
def test_run_interrupted_while_encoding_encodes_no_batch_twice(make_config, tmp_path, monkeypatch, batch_index):
    encode, batch_sizes, call_indices = Encoder.forward, [], count()

    def interrupt_once(encoder, images, precision):
        if next(call_indices) == batch_index:
            raise KeyboardInterrupt
        batch_sizes.append(len(images))
        return encode(encoder, images, precision)

    monkeypatch.setattr(Encoder, "forward", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_training(make_config("esn"), tmp_path / "run")
    # At most the 12 training images of one stage and the 4 test images evaluated so far.
    assert len(list((tmp_path / "run").rglob("*.tokens"))) <= 12 + 4
    run_training(make_config("esn"), tmp_path / "run")
    assert sum(batch_sizes) == 32 and not list((tmp_path / "run").rglob("*.tokens"))


def test_nan_loss_keeps_the_checkpoint_of_the_last_finite_epoch(make_config, tmp_path, monkeypatch):
    def inject_nan(plugin, strategy, **kwargs):
        if strategy.clock.train_iterations == 3:
            strategy.loss = strategy.loss * float("nan")

    monkeypatch.setattr(RehearsalPlugin, "before_backward", inject_nan)
    with pytest.raises(FloatingPointError, match="epoch 1 of stage 1"):
        run_training(make_config("mas"), tmp_path / "run")
    tensors, metadata = read_tensors(tmp_path / "run/checkpoints/epoch.safetensors")
    assert (metadata["stages"], metadata["epochs"]) == (2, 1)
    assert all(value.isfinite().all() for value in tensors.values())
    assert not (tmp_path / "run/results.json").exists()
