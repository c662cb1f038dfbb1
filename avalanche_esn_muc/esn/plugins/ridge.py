"""The plugin that fits the ridge readout."""

from typing import Any

import torch

from avalanche_esn_muc.esn.model import ESNModel
from avalanche_esn_muc.esn.stage_tokens import iterate_stage_tokens
from avalanche_esn_muc.models.ridge import RidgeReadout, pool_tokens
from avalanche_esn_muc.models.staged_model import eval_mode
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StrategyProtocol
from avalanche_esn_muc.training.statistics_keys import create_statistics_keys
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.validation import check_at_least


class RidgePlugin(Plugin):
    """Refit the ridge readout of an `ESNModel` to all learned classes after each stage, from accumulated statistics.

    Args:
        random_features: The number of random features, in addition to the pooled tokens. It is ignored if the model
            already has a readout.
    """

    def __init__(self, random_features: int = 4096) -> None:
        super().__init__()
        check_at_least(0, random_features=random_features)
        self.num_random_features = random_features

    def before_train_dataset_adaptation(self, strategy: StrategyProtocol[ESNModel], **kwargs: Any) -> None:
        model = strategy.model
        model.check_readout_is_complete()
        if model.stages and model.is_encoder_trainable(len(model.heads)):
            raise ValueError(
                "the backbone and the prompts must be frozen after the first stage, because training the encoder "
                "invalidates the statistics of the earlier stages"
            )

    @torch.no_grad()
    def after_training_exp(self, strategy: StrategyProtocol[ESNModel], **kwargs: Any) -> None:
        model = strategy.model
        with eval_mode(model):
            pooled_batches = [(pool_tokens(tokens), labels) for tokens, labels in iterate_stage_tokens(strategy)]
        pooled_tokens, labels = (
            distributed.all_gather_tensor(torch.cat(column)).to(strategy.device)
            for column in zip(*pooled_batches, strict=True)
        )
        head_classes, labels = create_statistics_keys(strategy, labels)
        if len(model.heads) > 1 and isinstance(model.readout, RidgeReadout):
            readout, statistics = model.readout, model.readout.get_statistics(head_classes)
        else:
            # The mean of a single class is no center: the mean direction of that class would be zero.
            center = pooled_tokens.mean(dim=0) * (len(head_classes[-1]) > 1)
            projection = torch.randn(len(center), self.num_random_features).to(center)
            readout, statistics = RidgeReadout.create_unfitted(center, projection), None
        model.readout = readout.add_stage(statistics, pooled_tokens, labels, head_classes)
        distributed.broadcast_tensors(model.readout.buffers())
