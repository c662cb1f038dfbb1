"""The plugin for one-stage training (MUC, Table 3)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from avalanche_esn_muc.data.samples import convert_to_class_ids
from avalanche_esn_muc.muc.feature_hook import FeatureCapturePlugin
from avalanche_esn_muc.muc.losses import side_loss
from avalanche_esn_muc.muc.model import MUCModel
from avalanche_esn_muc.muc.plugins.side_classifiers import OODImages, OODPlugin
from avalanche_esn_muc.training.protocol import StrategyProtocol


@contextmanager
def _freeze_running_stats(model: nn.Module) -> Iterator[None]:
    """Stop the updates of running statistics within the context. Layers in training mode still use batch statistics."""
    layers = [module for module in model.modules() if isinstance(module, _NormBase) and module.track_running_stats]
    for layer in layers:
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in layers:
            layer.track_running_stats = True


class OneStagePlugin(OODPlugin, FeatureCapturePlugin):
    """Train the side classifiers jointly with the extractor by adding Eq. 5 to each step, instead of a second phase.

    Args:
        ood_data: As in `SideClassifierPlugin`. Each step samples as many OOD images as the batch has images.
    """

    def before_training_exp(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        strategy.model.stages[-1].set_side_heads_trainable(True)

    def before_backward(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        model, head, features = strategy.model, strategy.model.stages[-1], self.pop_features()
        class_ids = convert_to_class_ids(strategy.mb_y)
        is_in_task = torch.isin(class_ids, head.classes)
        if not is_in_task.any():
            return
        ood_dataset = OODImages(self.ood_data, torch.randint(len(self.ood_data), (len(is_in_task),)).tolist(), model)
        ood_images = torch.stack([ood_dataset[index][0] for index in range(len(ood_dataset))])
        # Batch statistics, as for the task's images: normalizing with the running statistics lowers accuracy.
        with _freeze_running_stats(model):
            ood_features = model.encode(ood_images.to(strategy.device))
        targets = torch.searchsorted(head.classes, class_ids[is_in_task])
        logits, ood_logits = head.compute_side_logits(features[is_in_task]), head.compute_side_logits(ood_features)
        strategy.loss = strategy.loss + side_loss(logits, targets, ood_logits)

    def after_training_exp(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        strategy.model.stages[-1].set_side_heads_trainable(False)
