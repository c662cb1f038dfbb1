"""Access to the encoded training images of a stage, for plugins that run after its last epoch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from avalanche_esn_muc.data.batches import iterate_shard_batches
from avalanche_esn_muc.data.samples import convert_to_class_ids
from avalanche_esn_muc.esn.voting import VotingModel
from avalanche_esn_muc.training.protocol import StrategyProtocol


class StageTokenProvider(ABC):
    """The interface of a strategy that can provide the tokens of the current stage from a cache."""

    @abstractmethod
    def iterate_stage_tokens(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the same rows as the function `iterate_stage_tokens`."""


def iterate_stage_tokens(strategy: StrategyProtocol[VotingModel[Any]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Encode this rank's shard of the stage, with the evaluation transform.

    Yields:
        The result of `model.encode` for a batch, and the class ids of that batch on the CPU, shape [batch_size].
    """
    if isinstance(strategy, StageTokenProvider):
        yield from strategy.iterate_stage_tokens()
        return
    for images, labels, *_ in iterate_shard_batches(strategy.adapted_dataset.eval(), "Encoding", strategy.eval_mb_size):
        yield strategy.model.encode(images.to(strategy.device)), convert_to_class_ids(labels)
