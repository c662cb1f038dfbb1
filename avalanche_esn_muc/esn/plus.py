"""ESN with a ridge classifier over all stages."""

from collections.abc import Sequence
from typing import Any

from avalanche.core import BasePlugin
from torch import nn
from torch.optim import Optimizer

from avalanche_esn_muc.esn.model import ESNModel
from avalanche_esn_muc.esn.plugins.ridge import RidgePlugin
from avalanche_esn_muc.esn.strategy import ESN
from avalanche_esn_muc.training.strategy import Criterion


class ESNPlus(ESN):
    """`ESN` with a ridge classifier instead of the temperature vote.

    Args:
        model: An `ESNModel`, or a timm model or name to create one from.
        optimizer: As in `StagedStrategy`.
        criterion: As in `StagedStrategy`.
        random_features: The number of random features, in addition to the pooled tokens.
        plugins: Additional plugins, which run after the built-in ones.
        **kwargs: The arguments of `ESN`.

    Examples:
        >>> strategy = ESNPlus(model=ESNModel())
    """

    MODEL = ESNModel  # type: ignore[assignment]
    SUPPORTS_SINGLE_CLASS = True

    def __init__(
        self,
        model: nn.Module | str,
        optimizer: Optimizer | None = None,
        criterion: Criterion | None = None,
        *,
        random_features: int = 4096,
        plugins: Sequence[BasePlugin] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            model, optimizer, criterion, plugins=[RidgePlugin(random_features), *(plugins or [])], **kwargs
        )
