"""The allocator's thresholds are raised during training only."""

from unittest.mock import Mock

import pytest

from avalanche_esn_muc import load_model, save_model
from avalanche_esn_muc.utils import allocator
from tests.support import CallbackPlugin, make_model, make_nc_benchmark, make_strategy, train_strategy


@pytest.fixture
def thresholds(monkeypatch):
    """The latest value that was passed to `mallopt`, by parameter id."""
    values = {}
    monkeypatch.setattr(allocator, "_GLIBC", Mock(mallopt=values.__setitem__))
    for name in ("GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"):
        monkeypatch.delenv(name, raising=False)
    return values


def test_creating_loading_and_evaluating_do_not_configure_allocator(thresholds, tmp_path):
    save_model(make_model("esn"), tmp_path)
    make_strategy("esn", load_model(tmp_path)).eval(make_nc_benchmark().test_stream)
    assert thresholds == {}


def test_thresholds_are_reset_after_training_even_if_interrupted(thresholds):
    def check_and_interrupt(strategy):
        assert thresholds == allocator.TRAINING_THRESHOLDS
        raise KeyboardInterrupt

    train_strategy("esn")
    assert thresholds == allocator.DEFAULT_THRESHOLDS
    with pytest.raises(KeyboardInterrupt):
        train_strategy("esn", plugins=[CallbackPlugin(before_forward=check_and_interrupt)])
    assert thresholds == allocator.DEFAULT_THRESHOLDS


@pytest.mark.parametrize(
    ("name", "value"), [("MALLOC_TRIM_THRESHOLD_", "4096"), ("GLIBC_TUNABLES", "glibc.malloc.mmap_threshold=4096")]
)
def test_thresholds_set_by_user_are_not_changed(thresholds, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with allocator.retain_freed_memory():
        pass
    assert thresholds == {}
