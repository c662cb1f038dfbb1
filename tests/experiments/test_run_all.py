"""`experiments.run_all`: its order, time limit, resumption and cleanup."""

import signal
from contextlib import contextmanager
from dataclasses import replace

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from experiments import muc_figure4, muc_figure5, run_all
from experiments.common.job_queue import Job
from experiments.common.protocols import create_esn_run, create_muc_run
from experiments.common.results import ResultStore
from experiments.common.time_limit import TimeLimitReached, limit_time


@pytest.fixture
def run_queue(monkeypatch, small_resnet):
    """Call the command with `runs` as its queue, and return its result store."""

    def run(directory, runs, *arguments):
        monkeypatch.setattr(run_all, "list_jobs", lambda: [Job(run, 0) for run in runs])
        paths = [f"--runs={directory / 'runs'}", f"--results={directory / 'results'}"]
        run_all.main(["--minutes=60", "--size=smoke", *paths, *arguments])
        return ResultStore(directory / "results", ("smoke", "full"))

    return run


@contextmanager
def record_steps(alarm_step=None):
    """Record each optimizer step, and signal the time limit when `alarm_step` steps are done."""
    steps = []

    def record_step(optimizer, args, kwargs):
        if len(steps) == alarm_step:
            signal.raise_signal(signal.SIGALRM)
        steps.append(optimizer)

    with register_optimizer_step_pre_hook(record_step):
        yield steps


def list_models_and_caches(directory):
    return [path for path in (directory / "runs").rglob("*.safetensors") if path.parent.name != "backbone"]


def test_jobs_are_ordered_by_priority():
    keys = [(job.run.name, job.seed) for job in run_all.list_jobs()]
    main_names = [f"{method}-cifar100-5" for method in ("lwf", "muc-lwf", "mas", "muc-mas")] + ["esn-cifar100-authors"]
    assert keys[:5] == [(name, 0) for name in main_names] and len(set(keys)) == len(keys)
    later_keys = [
        ("esn-cifar100-anchor-3", 0),
        ("muc-mas-cifar100-5-no-factor", 0),
        ("lwf-cifar100-5", 1),
        ("esn-core50", 0),
        ("esn-cifar100-avalanche-ewc", 0),
    ]
    assert sorted(later_keys, key=keys.index) == later_keys


@pytest.mark.parametrize("run", [create_muc_run("lwf"), create_esn_run()], ids=["lwf", "esn"])
def test_next_call_resumes_without_repeating_finished_epochs(run, run_queue, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("experiments.common.smoke.EPOCH_COUNT", 3)
    with record_steps() as expected_steps:
        (expected,) = run_queue(tmp_path / "uninterrupted", [run]).load(run)
    # Two stages of three epochs: the limit falls after the first epoch of the second stage.
    with record_steps(alarm_step=len(expected_steps) * 4 // 6) as first_steps:
        assert run_queue(tmp_path, [run]).load(run) == []
    assert "time limit was reached" in capsys.readouterr().out and list_models_and_caches(tmp_path)
    with record_steps() as second_steps:
        (actual,) = run_queue(tmp_path, [run]).load(run)
    assert first_steps and len(first_steps) + len(second_steps) == len(expected_steps)
    assert actual["energy_histograms"] == expected["energy_histograms"]
    assert [path.name for path in (tmp_path / "results").iterdir()] == [f"{run.name}.smoke.0.json"]
    assert not list_models_and_caches(tmp_path) and not (tmp_path / "runs/cache").exists()
    with record_steps() as third_steps:
        run_queue(tmp_path, [run])
    assert not third_steps


def test_model_is_retained_until_its_analysis_is_finished(run_queue, tmp_path):
    base_run = create_muc_run("muc-lwf")
    interrupted_analysis = replace(muc_figure4.RUN, execute=lambda *arguments: signal.raise_signal(signal.SIGALRM))
    assert run_queue(tmp_path, [base_run, interrupted_analysis]).load(base_run)
    with record_steps() as steps:
        assert run_queue(tmp_path, [base_run, muc_figure4.RUN]).load(muc_figure4.RUN)
    assert not steps and not list_models_and_caches(tmp_path)


def test_runs_without_data_are_skipped_and_listed(run_queue, tmp_path, photos, backbone, capsys):
    (tmp_path / "empty").mkdir()
    skipped_runs = [muc_figure5.create_run("muc-mas", "facescrub"), create_muc_run("muc-lwf"), create_esn_run("core50")]
    run = create_esn_run().create_variant("small", backbone=backbone, experiences=2, epochs=1)
    data = [f"cifar100={photos}", f"svhn={tmp_path / 'empty'}", f"core50={tmp_path / 'missing'}"]
    store = run_queue(tmp_path, [*skipped_runs, run], "--size=full", "--data", *data)
    skipped_lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Skipped")]
    assert [line.rpartition(": ")[2] for line in skipped_lines] == [each.name for each in skipped_runs]
    assert store.load(run) and "--data facescrub=DIRECTORY" in skipped_lines[0]


def test_directories_of_other_commands_are_retained(run_queue, tmp_path, photos, backbone):
    run = create_esn_run().create_variant("small", backbone=backbone, experiences=2, epochs=1)
    directories = [tmp_path / f"runs/full/{run.name}.0", tmp_path / "runs/cache"]
    for directory in directories:
        directory.mkdir(parents=True)
    run_queue(tmp_path, [run], "--size=full", f"--data=cifar100={photos}")
    assert all(any(directory.iterdir()) for directory in directories)


def test_failed_run_does_not_block_later_runs(run_queue, tmp_path, capsys):
    invalid_run = create_muc_run("lwf").create_variant("invalid", strategy={"temperature": -1})
    with pytest.raises(SystemExit, match="1"):
        run_queue(tmp_path, [invalid_run, create_muc_run("lwf")])
    assert "Finished: lwf-cifar100-5, seed 0\nFailed: lwf-cifar100-5-invalid, seed 0" in capsys.readouterr().out


def test_time_limit_interrupts_blocked_call_and_restores_handler():
    handler = signal.getsignal(signal.SIGALRM)
    with pytest.raises(TimeLimitReached), limit_time(0.001):
        while True:
            signal.pause()
    assert signal.getsignal(signal.SIGALRM) == handler and signal.getitimer(signal.ITIMER_REAL) == (0, 0)


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "inf"])
def test_invalid_time_limit_is_rejected(minutes, capsys):
    with pytest.raises(SystemExit):
        run_all.main([f"--minutes={minutes}"])
    assert "--minutes must be positive and finite" in capsys.readouterr().err
