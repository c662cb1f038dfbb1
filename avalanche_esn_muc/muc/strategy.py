"""MUC-LwF, MUC-MAS and MUCPlus as Avalanche strategies."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from avalanche.core import BasePlugin
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_esn_muc.data.samples import convert_to_class_ids, load_probe_batch
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.muc.losses import adjust_replay_logits
from avalanche_esn_muc.muc.model import MUCModel
from avalanche_esn_muc.muc.plugins.exemplars import ExemplarPlugin
from avalanche_esn_muc.muc.plugins.gaussians import GaussianPlugin
from avalanche_esn_muc.muc.plugins.lwf import SideLwFPlugin
from avalanche_esn_muc.muc.plugins.mas import SideMASPlugin
from avalanche_esn_muc.muc.plugins.one_stage import OneStagePlugin
from avalanche_esn_muc.muc.plugins.rehearsal import RehearsalPlugin
from avalanche_esn_muc.muc.plugins.side_classifiers import SideClassifierPlugin
from avalanche_esn_muc.muc.plugins.stock_support import StockSupportPlugin
from avalanche_esn_muc.training.optimizers import compute_multistep_factor, reset_optimizer
from avalanche_esn_muc.training.stock_plugins import REPLAY_PLUGINS
from avalanche_esn_muc.training.strategy import Criterion, StagedStrategy
from avalanche_esn_muc.utils.validation import check_at_least


class MUCStrategy(StagedStrategy):
    """The two training phases of MUC, with any regularizer.

    Args:
        model: A `MUCModel`, or a classifier to create one from, which has side classifiers if `ood_data` is given.
        optimizer: As in `StagedStrategy`.
        criterion: As in `StagedStrategy`.
        regularizer: The plugin that limits the forgetting of earlier tasks.
        ood_data: Out-of-distribution images, as in `SideClassifierPlugin`. Required if the model has side classifiers.
        side_epochs: The number of epochs of the second phase.
        side_views: The number of augmented views of each image in the second phase.
        one_stage: Whether to train the side classifiers jointly with the extractor, without a second phase (Table 3).
        exemplars: The number of old images to store and train on, with balanced fine-tuning after each task (§4.5).
        plugins: Additional plugins, which run after the built-in ones.
        **kwargs: The arguments of `StagedStrategy`.
    """

    MODEL = MUCModel
    MODEL_NAME = "MUCModel"
    EPOCHS = 200
    LEARNING_RATE = 0.1
    SCHEDULE = partial(compute_multistep_factor, milestones=(120 / 200, 160 / 200, 180 / 200))
    MIN_STEPS_PER_STAGE = 3000

    model: MUCModel

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: Criterion | None = None,
        *,
        regularizer: BasePlugin,
        ood_data: Any = None,
        side_epochs: int = 80,
        side_views: int = 3,
        one_stage: bool = False,
        exemplars: int = 0,
        plugins: Sequence[BasePlugin] | None = None,
        **kwargs: Any,
    ) -> None:
        check_at_least(0, exemplars=exemplars)
        if not isinstance(model, StagedModel):
            model = MUCModel(model)
            if ood_data is None:
                model.side_classifiers = 0
                warnings.warn(
                    "ood_data is None, so there are no side classifiers: MUC reduces to its baseline.", stacklevel=3
                )
        builtin_plugins: list[BasePlugin] = [RehearsalPlugin()]
        if exemplars:
            builtin_plugins.append(ExemplarPlugin(exemplars))
        if isinstance(model, MUCModel) and model.side_classifiers:
            if one_stage:
                builtin_plugins.append(OneStagePlugin(ood_data))
            else:
                check_at_least(1, side_epochs=side_epochs, side_views=side_views)
                builtin_plugins.append(SideClassifierPlugin(ood_data, epochs=side_epochs, views=side_views))
        builtin_plugins += [regularizer, StockSupportPlugin()]
        super().__init__(model, optimizer, criterion, plugins=[*builtin_plugins, *(plugins or [])], **kwargs)

    def get_task_unaware_plugins(self) -> tuple[type, ...]:
        return (*super().get_task_unaware_plugins(), ExemplarPlugin)

    def get_criterion_input(self) -> Tensor:
        logits, model = super().get_criterion_input(), self.model
        is_replaying = self.is_training and model.rehearsal_mode and not self.routes_by_task
        if not (is_replaying and any(isinstance(plugin, REPLAY_PLUGINS) for plugin in self.plugins)):
            return logits
        head = model.stages[-1]
        old_class_count = len({class_id for each in model.stages for class_id in each.class_ids}) - len(head.class_ids)
        return adjust_replay_logits(logits, convert_to_class_ids(self.mb_y), head.classes, max(1, old_class_count))

    def prepare_model(self) -> None:
        if not self.model.stages:
            self.model.resolve_extractor(load_probe_batch(self.experience.dataset.train())[0])

    def make_optimizer(self, **kwargs: Any) -> None:
        # The heads take the place of a classifier's output layer, so they join its parameter group.
        reset_optimizer(self.optimizer, self.model, [*self.model.heads, *self.model.removed_layers])


class MUCLwF(MUCStrategy):
    """MUC with activation regularization (Liu et al. 2020, §3.3).

    Args:
        model: As in `MUCStrategy`.
        optimizer: As in `StagedStrategy`.
        criterion: As in `StagedStrategy`.
        alpha: As in `SideLwFPlugin`.
        temperature: The softmax temperature of the distillation loss.
        **kwargs: The arguments of `MUCStrategy`, except `regularizer`.

    Examples:
        >>> strategy = MUCLwF(model=MUCModel(), ood_data=svhn)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: Criterion | None = None,
        *,
        alpha: float | Sequence[float] | None = None,
        temperature: float = 2.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, optimizer, criterion, regularizer=SideLwFPlugin(temperature, alpha), **kwargs)


class MUCMAS(MUCStrategy):
    """MUC with parameter regularization (Liu et al. 2020, §3.2).

    Args:
        model: As in `MUCStrategy`.
        optimizer: As in `StagedStrategy`.
        criterion: As in `StagedStrategy`.
        strength: The weight λ of the penalty.
        stability: A constant stability factor γ. Default: the per-parameter factor of Eq. 10.
        **kwargs: The arguments of `MUCStrategy`, except `regularizer`.

    Examples:
        >>> strategy = MUCMAS(model=MUCModel(), ood_data=svhn)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: Criterion | None = None,
        *,
        strength: float = 0.01,
        stability: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, optimizer, criterion, regularizer=SideMASPlugin(strength, stability), **kwargs)


class MUCPlus(MUCLwF):
    """`MUCLwF` with a readout of class-conditional Gaussians that are compensated for feature drift.

    Args:
        model: As in `MUCStrategy`.
        optimizer: As in `StagedStrategy`.
        criterion: As in `StagedStrategy`.
        ood_data: Optional. If it is None and `model` is untrained, `model.side_classifiers` is set to 0.
        plugins: Additional plugins, which run after the built-in ones.
        **kwargs: The other arguments of `MUCLwF`.

    Examples:
        >>> strategy = MUCPlus(model=MUCModel())
    """

    EPOCHS = 50
    SUPPORTS_SINGLE_CLASS = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: Criterion | None = None,
        *,
        ood_data: Any = None,
        plugins: Sequence[BasePlugin] | None = None,
        **kwargs: Any,
    ) -> None:
        model = model if isinstance(model, StagedModel) else MUCModel(model)
        if ood_data is None and isinstance(model, MUCModel) and not model.stages:
            model.side_classifiers = 0
        super().__init__(
            model, optimizer, criterion, ood_data=ood_data, plugins=[GaussianPlugin(), *(plugins or [])], **kwargs
        )
