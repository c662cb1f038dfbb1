"""Estimation of a run's duration from a few timed steps of its model."""

from collections.abc import Callable
from dataclasses import replace

import torch

from avalanche_esn_muc import ESNModel, MUCLwF
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.factories import create_model
from avalanche_esn_muc.runs.resolution import ResolvedRun, resolve_run
from avalanche_esn_muc.utils.device import choose_device
from benchmarks.workload import measure_interleaved
from experiments.common.protocols import Run, train_run

BATCH_SIZE = 128
CPU_BACKBONE_BATCH_SIZE, CPU_RESNET_BATCH_SIZE = 4, 64
_estimate_cache: dict[str, float] = {}


def estimate_seconds(run: Run, config: RunConfig) -> float:
    """Estimate the duration with an empty cache. Only network passes count, so the error is up to a factor of 2."""
    key = f"{run.name}{replace(config, seed=0)}"
    if key not in _estimate_cache:
        trains_all_parameters = run.execute is not train_run and not run.base_name
        _estimate_cache[key] = _extrapolate_seconds(resolve_run(config), trains_all_parameters)
    return _estimate_cache[key]


def format_duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"about {minutes} min" if minutes < 120 else f"about {minutes / 60:,.0f} hours"


def _extrapolate_seconds(resolved_run: ResolvedRun, trains_all_parameters: bool) -> float:
    config, splits, device = resolved_run.config, resolved_run.splits, choose_device()
    train_count = sum(len(images) for split in splits for images in split.train.values())
    test_count = sum(len(images) for split in splits for images in split.test.values())
    model = create_model(resolved_run).to(device)
    model.add_head(range(10))
    if trains_all_parameters:
        model.requires_grad_(True)
    cpu_batch_size = CPU_BACKBONE_BATCH_SIZE if config.backbone else CPU_RESNET_BATCH_SIZE
    batch_size = cpu_batch_size if device.type == "cpu" else BATCH_SIZE
    images = torch.randn(batch_size, len(model.preprocessing.mean), *model.preprocessing.size, device=device)
    with torch.no_grad():
        forward_seconds = _measure_after_warmup(lambda: model(images)) / batch_size
    uses_token_cache = config.strategy_settings.get("views", 1) is not None
    if isinstance(model, ESNModel) and uses_token_cache and not model.is_encoder_trainable(1):
        tokens = model.encode(images[:1]).detach().expand(BATCH_SIZE, -1, -1)
        step_seconds = (
            _measure_after_warmup(lambda: model.compute_training_logits(tokens).sum().backward()) / BATCH_SIZE
        )
        return (train_count + test_count) * forward_seconds + train_count * config.epochs * step_seconds
    step_seconds = _measure_after_warmup(lambda: model(images).sum().backward()) / batch_size
    if issubclass(config.method_spec.load_strategy_class(), MUCLwF):
        step_seconds += forward_seconds  # The teacher's forward pass.
    return train_count * config.epochs * step_seconds + test_count * len(splits) / 2 * forward_seconds


def _measure_after_warmup(function: Callable[[], object]) -> float:
    return measure_interleaved({"function": function}, round_count=2)["function"]
