"""The base class of this library's plugins."""

from collections.abc import Mapping
from itertools import dropwhile
from typing import Any, ClassVar

from avalanche.benchmarks import DatasetExperience
from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.training.criterion import install_criterion
from avalanche_esn_muc.training.protocol import StagedStrategyProtocol, StrategyProtocol


class Plugin(SupervisedPlugin):
    """An Avalanche plugin that owns its state and supports distributed training.

    A plugin must not store its strategy: Avalanche loads a checkpoint by copying attributes to another strategy object.

    Attributes:
        state_name: The key under which `state_dict()` is stored, or None for a stateless plugin. It is part of the
            file format of run directories.
        runs_after: Plugin classes whose instances, if present, must precede this plugin in `strategy.plugins`.
    """

    state_name: ClassVar[str | None] = None
    runs_after: ClassVar[tuple[type, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(supports_distributed=True, **kwargs)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors that this plugin needs in the next stage, by name."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace this plugin's state with `state`, a result of `state_dict()`."""

    def restore_experience(
        self, strategy: StagedStrategyProtocol, experience: DatasetExperience, stage_index: int
    ) -> None:
        """Rebuild the state that derives from the dataset of `experience`, which was learned as stage `stage_index`."""

    def after_forward(self, strategy: StrategyProtocol[Any], **kwargs: Any) -> None:
        """On a plain template, restrict the step's criterion to the trainable heads, as a `StagedStrategy` does."""
        if not isinstance(strategy, StagedStrategyProtocol) and isinstance(strategy.model, StagedModel):
            install_criterion(strategy).training_output = strategy.mb_output

    def before_training(self, strategy: StrategyProtocol[Any], **kwargs: Any) -> None:
        """Raise `ValueError` if the order of `strategy.plugins` violates `runs_after`."""
        for plugin in dropwhile(lambda plugin: plugin is not self, strategy.plugins):
            if isinstance(plugin, self.runs_after):
                raise ValueError(
                    f"{type(self).__name__} must come after {type(plugin).__name__} in plugins, got the order "
                    f"{[type(entry).__name__ for entry in strategy.plugins]}"
                )
