"""The plugin that fits the Gaussian readout."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from avalanche_esn_muc.models.gaussians import GaussianReadout, compensate_drift
from avalanche_esn_muc.models.layer_means import compute_signed_root
from avalanche_esn_muc.models.staged_model import eval_mode
from avalanche_esn_muc.muc.features import extract_features
from avalanche_esn_muc.muc.model import MUCModel
from avalanche_esn_muc.muc.plugins.exemplars import ExemplarPlugin
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StrategyProtocol
from avalanche_esn_muc.training.statistics_keys import create_statistics_keys
from avalanche_esn_muc.utils import distributed


class GaussianPlugin(Plugin):
    """Add the classes of each task to the Gaussians of a `MUCModel`, and compensate the earlier ones for drift.

    It must come after any plugin that modifies the extractor at the end of a task, such as `ExemplarPlugin`.
    After a later task of one class without exemplars, it restores the extractor: such a task has no classification
    loss, and its drift cannot be extrapolated to other classes.
    """

    runs_after = (ExemplarPlugin,)

    def __init__(self) -> None:
        super().__init__()
        self._previous_model: MUCModel | None = None

    def before_train_dataset_adaptation(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        strategy.model.check_readout_is_complete()
        self._previous_model = deepcopy(strategy.model).eval() if strategy.model.stages else None

    def after_training_exp(self, strategy: StrategyProtocol[MUCModel], num_workers: int = 0, **kwargs: Any) -> None:
        model, dataset = strategy.model, strategy.experience.dataset.eval()
        has_exemplars = any(isinstance(plugin, ExemplarPlugin) for plugin in strategy.plugins)
        has_drifted = len(model.stages[-1].class_ids) > 1 or has_exemplars
        if self._previous_model is not None and not has_drifted:
            model.extractor.load_state_dict(self._previous_model.extractor.state_dict())
        models = [model] if self._previous_model is None else [model, self._previous_model]

        def encode_images(images: Tensor) -> Tensor:
            return compute_signed_root(torch.stack([version.encode_layers(images) for version in models], dim=1))

        with eval_mode(model):
            features, labels = extract_features(dataset, encode_images, strategy.device, num_workers)
        head_classes, labels = create_statistics_keys(strategy, labels)
        new_features, *old_features = features.unbind(dim=1)
        readout, statistics = GaussianReadout({}), None
        if old_features:
            assert isinstance(model.readout, GaussianReadout)
            readout = model.readout
            statistics = compensate_drift(readout.get_statistics(head_classes), old_features[0], new_features)
        model.readout = readout.add_stage(statistics, new_features, labels, head_classes, has_drifted=has_drifted)
        self._previous_model = None
        distributed.broadcast_tensors(model.readout.buffers())
