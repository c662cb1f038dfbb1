"""Checkpoints from which an interrupted run resumes with the result of an uninterrupted run.

They contain no random number generator state, because each epoch is seeded from the seed, the stage and the epoch.
"""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from avalanche_esn_muc.runs.optimizer_state import flatten_optimizer_state, load_optimizer_state
from avalanche_esn_muc.runs.plugin_states import get_state_names
from avalanche_esn_muc.runs.results import RunMetrics
from avalanche_esn_muc.serialization.saved_models import get_state_to_save, load_saved_state
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StagedStrategyProtocol, StrategyProtocol
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.tensor_files import add_prefix, read_tensors, strip_prefix, write_tensors

logger = logging.getLogger(__name__)


class CheckpointPlugin(Plugin):
    """Save a checkpoint after each epoch, and resume a stage from its latest one.

    It must follow the strategy's built-in plugins, which copy teachers and anchors from the model as it is at the
    start of the stage. The caller saves and loads the checkpoints between stages.

    Args:
        checkpoint_directory: The directory of this run's checkpoints.
        first_stage_path: A cache file for the last epoch of the first stage, shared by runs whose first stages are
            identical.
    """

    def __init__(self, checkpoint_directory: Path, first_stage_path: Path | None = None) -> None:
        super().__init__()
        self.stage_path = checkpoint_directory / "stage.safetensors"
        self.epoch_path = checkpoint_directory / "epoch.safetensors"
        self.first_stage_path = first_stage_path
        self._start_time = time.perf_counter()

    @property
    def stage_seconds(self) -> float:
        """The training time of the current stage, including the finished epochs of interrupted attempts."""
        return time.perf_counter() - self._start_time

    def save_stage(self, strategy: StagedStrategyProtocol, metrics: RunMetrics) -> None:
        """Write the model, the plugin states and `metrics` after a stage. Only rank 0 writes."""
        if distributed.is_main():
            tensors = add_prefix("model", get_state_to_save(strategy.model))
            for state_name, state in strategy.get_plugin_states().items():
                tensors |= add_prefix(state_name, state)
            write_tensors(self.stage_path, tensors, metrics.to_json())

    def load_stage(self, strategy: StagedStrategyProtocol, train_stream: Any) -> RunMetrics:
        """Restore `strategy` to the end of the last finished stage of `train_stream`, if there is one.

        Returns:
            The metrics recorded up to that stage.
        """
        if not (checkpoint := _read_checkpoint(self.stage_path, "the run restarts from its first stage")):
            return RunMetrics()
        tensors, metadata = checkpoint
        metrics = RunMetrics.from_json(metadata)
        load_saved_state(strategy.model, strip_prefix("model", tensors))
        strategy.load_plugin_states({name: strip_prefix(name, tensors) for name in get_state_names(strategy)})
        parent_stage_count = len(strategy.model.heads) - metrics.trained_stage_count
        for index in range(metrics.trained_stage_count):
            strategy.restore_experience(train_stream[index], parent_stage_count + index)
        return metrics

    def before_training(self, strategy: StrategyProtocol[Any], **kwargs: Any) -> None:
        super().before_training(strategy, **kwargs)
        self._start_time = time.perf_counter()

    def before_training_exp(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        stage_count = len(strategy.model.heads)
        checkpoint = distributed.broadcast_object(self._read_epoch(stage_count) if distributed.is_main() else None)
        if checkpoint is None:
            return
        tensors, metadata = checkpoint
        for name, value in strategy.model.get_mutable_state().items():
            value.copy_(tensors[f"model/{name}"])
        load_optimizer_state(strategy.optimizer, strategy.model, _get_optimizer_entries(tensors, metadata))
        strategy.resume_from_epoch(metadata["epochs"])
        self._start_time -= metadata["seconds"]

    def after_training_epoch(self, strategy: StagedStrategyProtocol, **kwargs: Any) -> None:
        if not distributed.is_main():
            return
        stage_count, epoch_count = len(strategy.model.heads), strategy.clock.train_exp_epochs + 1
        optimizer_tensors, optimizer_values = flatten_optimizer_state(strategy.optimizer, strategy.model)
        tensors = add_prefix("model", strategy.model.get_mutable_state()) | add_prefix("optimizer", optimizer_tensors)
        metadata = {
            "stages": stage_count,
            "epochs": epoch_count,
            "seconds": self.stage_seconds,
            "optimizer": optimizer_values,
        }
        write_tensors(self.epoch_path, tensors, metadata)
        if self.first_stage_path and stage_count == 1 and epoch_count == strategy.train_epochs:
            write_tensors(self.first_stage_path, tensors, metadata)

    def _read_epoch(self, stage_count: int) -> tuple[dict[str, Tensor], Any] | None:
        """Return the latest epoch checkpoint of a model with `stage_count` stages, or None."""
        if self.first_stage_path and stage_count == 1:
            # A missing or corrupt cache entry is recomputed.
            with suppress(OSError, ValueError):
                return read_tensors(self.first_stage_path)
        checkpoint = _read_checkpoint(self.epoch_path, "the stage restarts from its first epoch")
        return checkpoint if checkpoint and checkpoint[1]["stages"] == stage_count else None


def _read_checkpoint(path: Path, consequence: str) -> tuple[dict[str, Tensor], Any] | None:
    """Return the checkpoint at `path`, or None if it is missing or corrupt. Training again gives the same result."""
    try:
        return read_tensors(path) if path.is_file() else None
    except ValueError as error:
        logger.warning("%s, so %s", error, consequence)
        return None


def _get_optimizer_entries(tensors: dict[str, Tensor], metadata: dict[str, Any]) -> dict[str, Any]:
    if "optimizer" not in metadata:
        # Checkpoints of version 0.1.0 store only SGD's momentum.
        return {f"{name}/momentum_buffer": value for name, value in strip_prefix("momentum", tensors).items()}
    return {**strip_prefix("optimizer", tensors), **metadata["optimizer"]}
