"""The plugin that adapts a `MUCModel` to the assumptions of stock Avalanche code."""

from typing import Any

import torch
from avalanche.training.plugins import AGEMPlugin, GSS_greedyPlugin, MIRPlugin
from torch import nn

from avalanche_esn_muc.models.heads import MASKED_LOGIT
from avalanche_esn_muc.muc.model import MUCModel
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StrategyProtocol


class StockSupportPlugin(Plugin):
    """Support A-GEM, GSS and MIR, and keep the user's classifier usable. It precedes the user's plugins."""

    def __init__(self) -> None:
        super().__init__()
        self._has_mir = False
        self._frozen_parameters: list[nn.Parameter] = []

    def before_training_exp(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        self._refreeze_parameters()
        self._has_mir = any(isinstance(plugin, MIRPlugin) for plugin in strategy.plugins)
        if any(isinstance(plugin, AGEMPlugin | GSS_greedyPlugin) for plugin in strategy.plugins):
            # These call `grad.view(-1)`, which fails in the channels-last layout.
            for parameter in strategy.model.parameters():
                parameter.data, parameter.grad = parameter.data.contiguous(), None

    def before_backward(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        # MIR differentiates the loss with respect to every parameter, which fails for a frozen one.
        if self._has_mir:
            self._frozen_parameters = [each for each in strategy.model.parameters() if not each.requires_grad]
            for parameter in self._frozen_parameters:
                parameter.requires_grad_(True)

    def after_backward(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        self._refreeze_parameters()

    def _refreeze_parameters(self) -> None:
        while self._frozen_parameters:
            self._frozen_parameters.pop().requires_grad_(False).grad = None

    @torch.no_grad()
    def after_training_exp(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        """Copy the main heads to the output layer of the user's classifier, which a script may go on calling."""
        model = strategy.model
        for layer in model.removed_layers:
            layer.to(strategy.device)
            if not isinstance(layer, nn.Linear):
                continue
            if layer.in_features == model.feature_dim and layer.out_features >= model.num_classes:
                layer.weight.zero_()
                bias = torch.full_like(layer.weight[:, 0], MASKED_LOGIT)
                for head in model.stages:
                    layer.weight[head.classes], bias[head.classes] = head.main.weight, head.main.bias
                if layer.bias is not None:
                    layer.bias.copy_(bias)
                else:
                    layer.bias = nn.Parameter(bias)
