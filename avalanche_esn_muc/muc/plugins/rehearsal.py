"""The plugin that unfreezes the old main heads when a batch contains old classes."""

from typing import Any

from avalanche.training.plugins import GEMPlugin

from avalanche_esn_muc.data.samples import convert_to_class_ids
from avalanche_esn_muc.muc.model import MUCModel
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StagedStrategyProtocol, StrategyProtocol
from avalanche_esn_muc.utils import distributed


class RehearsalPlugin(Plugin):
    """Train all main heads on a step that involves old classes (replay, exemplars or GEM), otherwise the last one."""

    def before_forward(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        model = strategy.model
        if isinstance(strategy, StagedStrategyProtocol):
            class_ids, is_routed = strategy.get_batch_class_ids(), strategy.routes_by_task
        else:
            class_ids, is_routed = set(convert_to_class_ids(strategy.mb_y).tolist()), False
        if any(isinstance(plugin, GEMPlugin) for plugin in strategy.plugins):
            # GEM raises the old logits above the new ones on its memory, and the batch's loss must balance that.
            class_ids = class_ids.union(*(head.class_ids for head in model.stages))
        has_old_classes = is_routed or not class_ids.issubset(model.stages[-1].class_ids)
        model.set_rehearsal_mode(any(distributed.all_gather_object(has_old_classes)))

    def after_training_exp(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        strategy.model.set_rehearsal_mode(False)
