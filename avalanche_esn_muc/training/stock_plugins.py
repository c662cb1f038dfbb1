"""The stock Avalanche plugins that a strategy rejects, and the adaptations that others need."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from avalanche.training import plugins as stock
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval
from avalanche.training.utils import copy_params_dict, zerolike_params_dict

from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.training.plugin import Plugin

type Rejections = Mapping[tuple[type, ...], str]
"""The reason for which each group of plugin classes is rejected."""

REJECTED_BY_ALL: Rejections = {
    (stock.GDumbPlugin, stock.FromScratchTrainingPlugin): (
        "it resets the model for each experience, which invalidates the heads of the earlier stages"
    ),
    (stock.CWRStarPlugin, stock.CoPEPlugin): (
        "it rewrites a single output layer for all classes, but the model has one head per stage"
    ),
    (
        stock.CurrentDataNCMUpdate,
        stock.MemoryNCMUpdate,
        stock.NCMOracle,
        stock.CurrentDataFeCAMUpdate,
        stock.MemoryFeCAMUpdate,
        stock.FeCAMOracle,
    ): "it updates an eval_classifier that would replace the heads; the Plus strategies predict from class statistics",
    (stock.BiCPlugin,): "it passes verbose to MultiStepLR, which current torch rejects, so it also fails with Naive",
}

REPLAY_PLUGINS = (stock.ReplayPlugin, stock.GenerativeReplayPlugin, stock.GSS_greedyPlugin, stock.RARPlugin)
"""The plugins that add samples of earlier experiences to each batch."""

OLD_SAMPLE_PLUGINS = (
    *REPLAY_PLUGINS[1:],
    stock.AGEMPlugin,
    stock.GEMPlugin,
    stock.MIRPlugin,
    stock.TrainGeneratorAfterExpPlugin,
)
"""The plugins that use samples of earlier experiences, except for `ReplayPlugin`."""

_OBSERVERS = (Plugin, stock.EvaluationPlugin, stock.LRSchedulerPlugin, stock.EarlyStoppingPlugin, PeriodicEval, Clock)


def check_plugins(strategy_name: str, plugins: Iterable[Any], rejections: Rejections) -> None:
    """Raise `ValueError`, with the name of the plugin and the reason, if one of `plugins` is in `rejections`."""
    for plugin in plugins:
        for plugin_classes, reason in rejections.items():
            if isinstance(plugin, plugin_classes):
                raise ValueError(f"{strategy_name} does not support {type(plugin).__name__}: {reason}")
        if isinstance(plugin, stock.GenerativeReplayPlugin) and plugin.is_weighted_replay:
            raise ValueError(
                f"{strategy_name} does not support GenerativeReplayPlugin with is_weighted_replay=True: "
                "it pairs the labels of the generated images with the outputs of the real batch"
            )


def has_external_plugin(plugins: Iterable[Any]) -> bool:
    """Return whether one of `plugins` may read the logits of old classes or change the mode of the model."""
    return not all(isinstance(plugin, _OBSERVERS) for plugin in plugins)


def adapt_plugins_to_new_head(plugins: Iterable[Any], model: StagedModel[Any]) -> None:
    """Correct the state of the plugins that assume a fixed model. Call this after `before_training_exp`."""
    for plugin in plugins:
        if isinstance(plugin, stock.RWalkPlugin):
            # It lists the parameters once per call of `train`, before the head exists.
            plugin.checkpoint_loss = _add_missing(plugin.checkpoint_loss, zerolike_params_dict(model))
            plugin.checkpoint_scores = _add_missing(plugin.checkpoint_scores, zerolike_params_dict(model))
            plugin.checkpoint_params = _add_missing(plugin.checkpoint_params, copy_params_dict(model))
        elif isinstance(plugin, stock.GenerativeReplayPlugin) and hasattr(plugin, "old_model"):
            # Its copy of the model labels the generated images, which the untrained head must not claim.
            plugin.old_model.truncate_heads(len(model.heads) - 1)


def _add_missing(entries: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    # RWalk takes the maximum of each entry, which fails for the empty prompts of an ESNModel.
    return {name: entries.get(name, default) for name, default in defaults.items() if default.data.numel()}


@contextmanager
def hide_readout_from(plugin: Any, model: StagedModel[Any]) -> Iterator[None]:
    """Detach the readout within the context if `plugin` is an `EWCPlugin`.

    EWC differentiates the loss in eval mode. The readout is fitted to the same images, so that gradient would vanish.
    """
    if not isinstance(plugin, stock.EWCPlugin):
        yield
        return
    readout, model.readout = model.readout, None
    try:
        yield
    finally:
        model.readout = readout
