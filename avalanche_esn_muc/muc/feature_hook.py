"""Capture of the features of a strategy's forward pass, so that a plugin's loss needs no second pass."""

from typing import Any

from torch import Tensor

from avalanche_esn_muc.muc.model import MUCModel
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StrategyProtocol


class FeatureCapturePlugin(Plugin):
    """The base class of the plugins whose `before_backward` uses the extractor's output for the current batch."""

    def __init__(self) -> None:
        super().__init__()
        self._features: list[Tensor] = []
        self._hook_handle: Any = None

    def before_forward(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        # A later plugin may call the model in this hook, so the last call before after_forward counts.
        def capture_features(module: Any, inputs: Any, features: Tensor) -> None:
            self._features = [features]

        self._remove_hook()
        self._hook_handle = strategy.model.extractor.register_forward_hook(capture_features)

    def after_forward(self, strategy: StrategyProtocol[Any], **kwargs: Any) -> None:
        super().after_forward(strategy, **kwargs)
        self._remove_hook()

    def pop_features(self) -> Tensor:
        """Return and release the captured output, shape [batch_size, feature_dim]."""
        return self._features.pop().float()

    def _remove_hook(self) -> None:
        if self._hook_handle is not None:
            self._hook_handle.remove()
            self._hook_handle = None
