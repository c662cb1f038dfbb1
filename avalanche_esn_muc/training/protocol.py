"""The parts of a strategy that plugins and metrics may use."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from avalanche.benchmarks import DatasetExperience
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import BasePlugin
from avalanche.training.plugins.clock import Clock
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_esn_muc.models.heads import Prediction
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.training.tasks import TaskIndex


class StrategyProtocol[Model: nn.Module](Protocol):
    """The attributes that every Avalanche `SupervisedTemplate` has, with Avalanche's meanings.

    The type parameter is the model class that the plugin requires, as in `StrategyProtocol[MUCModel]`.
    """

    optimizer: Optimizer
    device: torch.device
    plugins: list[BasePlugin]
    clock: Clock
    train_epochs: int
    train_mb_size: int
    eval_mb_size: int
    experience: DatasetExperience
    adapted_dataset: AvalancheDataset
    dataloader: Any
    mb_output: Tensor
    loss: Tensor

    @property
    def model(self) -> Model:
        """The model that is trained."""

    @property
    def mb_x(self) -> Tensor:
        """The images of the current batch, shape [batch_size, channels, height, width]."""

    @property
    def mb_y(self) -> Tensor:
        """The class ids of the current batch, shape [batch_size], or its soft targets."""


@runtime_checkable
class StagedStrategyProtocol(StrategyProtocol[StagedModel[Any]], Protocol):
    """The additional members of a `StagedStrategy`, which documents them.

    A plugin that must also work on a plain `SupervisedTemplate` checks for this protocol with `isinstance`.
    """

    seed: int
    mb_prediction: Prediction | None
    mb_features: Tensor | None
    routes_by_task: bool
    use_task_labels: bool
    task_index: TaskIndex
    stage_of_experience: dict[int, int]

    def get_batch_class_ids(self) -> set[int]: ...

    def resume_from_epoch(self, epoch_index: int) -> None: ...

    def restore_experience(self, experience: DatasetExperience, stage_index: int) -> None: ...

    def get_plugin_states(self) -> dict[str, dict[str, Tensor]]: ...

    def load_plugin_states(self, states: Mapping[str, Mapping[str, Tensor]]) -> None: ...
