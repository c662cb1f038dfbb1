"""Avalanche's strategies, with the data, network and schedule of one of our runs and untuned hyperparameters."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
from avalanche.core import SupervisedPlugin
from avalanche.training import DER, EWC, BiC, GDumb, ICaRL, LwF, Naive, Replay
from avalanche.training.templates import SupervisedTemplate
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import MultiStepLR

from avalanche_esn_muc import ESNModel, MUCModel, __version__
from avalanche_esn_muc.data.batches import BATCH_SIZE
from avalanche_esn_muc.runs import directory, environment
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.factories import create_model, create_run_benchmark
from avalanche_esn_muc.runs.resolution import resolve_run
from avalanche_esn_muc.training.clipping import ClippingPlugin
from avalanche_esn_muc.training.metrics import compute_final_accuracy, compute_final_forgetting, create_silent_evaluator
from avalanche_esn_muc.training.optimizers import Schedule, create_sgd, pickle_by_name
from avalanche_esn_muc.utils.device import choose_device
from avalanche_esn_muc.utils.files import write_json
from avalanche_esn_muc.utils.rng import fork_seeded_rng
from experiments.common.protocols import Result, Run

BUFFER_FREE_STRATEGIES = {
    "naive": Naive,
    "ewc": partial(EWC, ewc_lambda=100),
    "lwf": partial(LwF, alpha=1, temperature=2),
}
REPLAY_STRATEGIES = {"er": Replay, "gdumb": GDumb, "bic": BiC, "der++": DER}
ICARL_SGD_SETTINGS = {"lr": 2.0, "weight_decay": 1e-5}
"""From Rebuffi et al. iCaRL's loss is averaged over all classes, so it needs a high learning rate."""


def create_comparison_run(base_run: Run, method: str, buffer_size: int = 0) -> Run:
    """Return `base_run` with its strategy replaced by Avalanche's `method`, which stores `buffer_size` images."""
    run = base_run.create_variant(f"avalanche-{method}")
    if buffer_size:
        run = run.create_variant(str(buffer_size), strategy={"exemplars": buffer_size})
    return replace(run, execute=partial(_train_comparison, method=method))


def is_comparison_run(run: Run) -> bool:
    return isinstance(run.execute, partial) and run.execute.func is _train_comparison


class EpochLRSchedulerPlugin(SupervisedPlugin):
    """Set the learning rate of each epoch to `learning_rate` times `schedule`, restarting in each experience."""

    def __init__(self, learning_rate: float, schedule: Schedule) -> None:
        super().__init__()
        self.learning_rate, self.schedule = learning_rate, schedule

    def before_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        for group in strategy.optimizer.param_groups:
            group["lr"] = self.learning_rate * self.schedule(strategy.clock.train_exp_epochs / strategy.train_epochs)


def _create_multistep_scheduler(optimizer: Optimizer, *, verbose: bool, **options: Any) -> MultiStepLR:
    """Discard `verbose`, which Avalanche's BiC passes and torch no longer accepts."""
    return MultiStepLR(optimizer, **options)


def _create_strategy(
    method: str, buffer_size: int, config: RunConfig, model: ESNModel | MUCModel, class_count: int
) -> SupervisedTemplate:
    """Return a strategy that fine-tunes all of `model`'s feature extractor, with one linear classifier."""
    extractor = (model.pretrained if config.backbone else model.extractor).requires_grad_(True)
    classifier = nn.Linear(extractor.num_features if config.backbone else model.feature_dim, class_count)
    network, replaced_strategy = nn.Sequential(extractor, classifier), config.method_spec.load_strategy_class()
    optimizer = create_sgd(network.parameters(), replaced_strategy.LEARNING_RATE)
    if method == "icarl":
        optimizer.param_groups[0].update(ICARL_SGD_SETTINGS)
    options = {
        "optimizer": optimizer,
        "plugins": [
            EpochLRSchedulerPlugin(optimizer.param_groups[0]["lr"], replaced_strategy.SCHEDULE),
            ClippingPlugin(),
        ],
        "train_mb_size": BATCH_SIZE,
        "eval_mb_size": BATCH_SIZE,
        "train_epochs": config.epochs,
        "device": choose_device(),
        "evaluator": create_silent_evaluator,
    }
    if method == "icarl":
        options |= {"memory_size": buffer_size, "fixed_memory": True, "buffer_transform": None}
        return ICaRL(feature_extractor=extractor, classifier=classifier, **options)
    options |= {"model": network, "criterion": nn.CrossEntropyLoss()}
    if buffer_size:
        return REPLAY_STRATEGIES[method](mem_size=buffer_size, **options)
    return BUFFER_FREE_STRATEGIES[method](**options)


def _train_comparison(config: RunConfig, run_directory: Path, cache_directory: Path, *, method: str) -> Result:
    """Train and evaluate Avalanche's `method`, resuming from the Avalanche checkpoint of the last finished stage."""
    if directory.is_run_finished(run_directory):
        return directory.read_results(run_directory)
    resolved_run = resolve_run(config, directory.read_format_version(run_directory))
    config = resolved_run.config
    buffer_size = config.strategy_settings.get("exemplars", 0)
    settings = resolved_run.settings | {"method": f"avalanche-{method}", "strategy_settings": {}, "memory": buffer_size}
    with fork_seeded_rng(resolved_run.seed, "model"):
        model = create_model(resolved_run)
        benchmark = create_run_benchmark(resolved_run, model)
        # BiC reserves 10% of the buffer size for validation, which could exceed a small training set.
        buffer_size = min(buffer_size, sum(len(experience.dataset) for experience in benchmark.train_stream))
        strategy = _create_strategy(method, buffer_size, config, model, benchmark.n_classes)
    # Avalanche's checkpoints contain the strategy's attributes, so the metrics are stored there.
    strategy.matrix, strategy.seconds = [], 0.0
    # A pickle is valid only for the version that wrote it, so a run of another version restarts.
    checkpoint_path, test_stream = run_directory / f"stage-{__version__}.pkl", benchmark.test_stream
    with directory.lock_run_directory(run_directory, settings):
        strategy, _ = maybe_load_checkpoint(strategy, checkpoint_path)
        for experience_index in range(len(strategy.matrix), benchmark.n_experiences):
            start_time = time.perf_counter()
            with (
                fork_seeded_rng(resolved_run.seed, experience_index),
                patch("avalanche.training.plugins.bic.MultiStepLR", _create_multistep_scheduler),
            ):
                strategy.train(benchmark.train_stream[experience_index])
            is_last_stage = experience_index + 1 == benchmark.n_experiences
            metrics = strategy.eval(test_stream if is_last_stage else test_stream[: experience_index + 1])
            accuracies = metrics["Accuracy_Matrix/eval_phase/test_stream"][-1].tolist()
            strategy.matrix.append(accuracies + [0.0] * (len(test_stream) - len(accuracies)))
            strategy.seconds += time.perf_counter() - start_time
            pickle_by_name(strategy.optimizer)
            save_checkpoint(strategy, partial_path := run_directory / ".stage.partial")
            partial_path.replace(checkpoint_path)
        accuracy_matrix = torch.tensor(strategy.matrix, dtype=torch.float64)
        result = {
            "format_version": directory.FORMAT_VERSION,
            "final_accuracy": compute_final_accuracy(accuracy_matrix),
            "final_forgetting": compute_final_forgetting(accuracy_matrix),
            "accuracy_matrix": strategy.matrix,
            "seconds": strategy.seconds,
            "settings": settings,
            "versions": environment.get_versions(),
            "hardware": environment.describe_hardware(strategy.device, "float32"),
        }
        write_json(run_directory / directory.RESULTS_FILENAME, result)
        checkpoint_path.unlink()
    return result
