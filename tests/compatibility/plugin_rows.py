"""Every plugin of `avalanche.training.plugins`."""

from copy import deepcopy
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from avalanche.training import plugins as stock
from torch import nn
from torch.nn import functional as F

from tests.compatibility.rows import LEARNING_RATE, MUC_METHODS, Row, make_stock_strategy
from tests.support import CallbackPlugin, load_images_and_labels, make_nc_benchmark

OLD_IMAGES, OLD_LABELS = load_images_and_labels(make_nc_benchmark().train_stream[0])
NEW_IMAGES, _ = load_images_and_labels(make_nc_benchmark().train_stream[1])


def train_stages(method, create_plugins=lambda *_: [], stage_count=2):
    """Return the strategy, and the quantities that measure how much the last stage disturbs the first."""
    *old_experiences, last_experience = make_nc_benchmark(2 * stage_count, stage_count).train_stream
    strategy = make_stock_strategy(method, create_plugins, train_epochs=3)
    strategy.train(old_experiences)
    old_model = deepcopy(strategy.model)
    strategy.train(last_experience)
    if method == "naive":
        return None
    model = strategy.model
    with torch.no_grad():
        pairs = zip(model.extractor.parameters(), old_model.extractor.parameters(), strict=True)
        features, old_features = model.encode(NEW_IMAGES), old_model.encode(NEW_IMAGES)
        log_probabilities = [model.heads[0].main(each).log_softmax(dim=1) for each in (features, old_features)]
        return {
            "strategy": strategy,
            "weight drift": sum((new - old).square().sum() for new, old in pairs),
            "feature drift": F.mse_loss(features, old_features),
            "feature rotation": 1 - F.cosine_similarity(features, old_features).mean(),
            "drift of old outputs": F.kl_div(*log_probabilities, log_target=True, reduction="batchmean"),
            "loss on old classes": F.cross_entropy(model(OLD_IMAGES), OLD_LABELS),
        }


get_baseline = cache(train_stages)


def reject_plugin(create_plugins, method, strategies):
    strategies.append(make_stock_strategy(method, create_plugins))


def make_muc_row(name, quantity, create_plugin, stage_count=2):
    def create_plugins(model, optimizer):
        return [create_plugin()]

    def check(method):
        baseline = get_baseline(method, stage_count=stage_count)[quantity]
        assert train_stages(method, create_plugins, stage_count)[quantity] < 0.95 * baseline

    return Row(name, f"reduces the {quantity}", check, MUC_METHODS, partial(reject_plugin, create_plugins))


def make_rejected_row(plugin_class, **options):
    def create_plugins(model, optimizer):
        return [plugin_class(model) if plugin_class is stock.CWRStarPlugin else plugin_class()]

    return Row(plugin_class.__name__, methods=(), reject=partial(reject_plugin, create_plugins), **options)


class MemorizingGenerator(nn.Module):
    def generate(self, image_count):
        return OLD_IMAGES[torch.randint(len(OLD_IMAGES), (image_count,))]


def make_generative_replay(**options):
    experiences = []
    generator_strategy = SimpleNamespace(model=MemorizingGenerator(), train=experiences.append, experiences=experiences)
    return stock.GenerativeReplayPlugin(generator_strategy, **options)


def check_generator_training(method):
    replay = make_generative_replay()
    train_stages(method, lambda *_: [replay, stock.TrainGeneratorAfterExpPlugin()])
    assert [each.current_experience for each in replay.generator_strategy.experiences] == [0, 1]


def check_synaptic_intelligence(method):
    plugin = stock.SynapticIntelligencePlugin(1.0)
    model = train_stages(method, lambda *_: [plugin])["strategy"].model
    name, weight = next(model.named_parameters())
    assert plugin.ewc_data[0][name].data.equal(weight.flatten()) and plugin.ewc_data[1][name].data.any()


def check_early_stopping(method):
    benchmark, plugin = make_nc_benchmark(), stock.EarlyStoppingPlugin(1, "test_stream", "Final_Accuracy", margin=2.0)
    strategy = make_stock_strategy(method, lambda *_: [plugin], eval_every=1, train_epochs=9)
    strategy.train(benchmark.train_stream[0], eval_streams=[benchmark.test_stream[:1]])
    assert strategy.clock.train_exp_epochs == 2


def check_scheduler(method):
    rates = []

    def create_plugins(model, optimizer):
        recorder = CallbackPlugin(before_training_epoch=lambda _: rates.append(optimizer.param_groups[0]["lr"]))
        return [stock.LRSchedulerPlugin(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)), recorder]

    make_stock_strategy(method, create_plugins, train_epochs=2).train(make_nc_benchmark().train_stream)
    assert rates == pytest.approx([LEARNING_RATE, LEARNING_RATE / 2] * 2)


PLUGIN_ROWS = [
    Row("EarlyStoppingPlugin", "ends the stage early", check_early_stopping),
    Row("LRSchedulerPlugin", "sets the learning rate of each epoch", check_scheduler),
    make_muc_row("EWCPlugin (separate)", "weight drift", lambda: stock.EWCPlugin(1000)),
    make_muc_row("EWCPlugin (online)", "weight drift", lambda: stock.EWCPlugin(1000, "online", 0.9)),
    make_muc_row("MASPlugin", "weight drift", lambda: stock.MASPlugin(5)),
    make_muc_row("RWalkPlugin", "weight drift", lambda: stock.RWalkPlugin(5, delta_t=2)),
    make_muc_row("LwFPlugin", "drift of old outputs", lambda: stock.LwFPlugin(10)),
    make_muc_row("LFLPlugin", "feature drift", lambda: stock.LFLPlugin(3)),
    make_muc_row("FeatureDistillationPlugin", "feature rotation", lambda: stock.FeatureDistillationPlugin(2)),
    Row(
        "SynapticIntelligencePlugin",
        "accumulates the extractor's importance",
        check_synaptic_intelligence,
        MUC_METHODS,
        partial(reject_plugin, lambda *_: [stock.SynapticIntelligencePlugin(1.0)]),
    ),
    make_muc_row("ReplayPlugin", "loss on old classes", lambda: stock.ReplayPlugin(12)),
    make_muc_row("GEMPlugin", "loss on old classes", lambda: stock.GEMPlugin(12, 0.5)),
    make_muc_row("AGEMPlugin", "loss on old classes", lambda: stock.AGEMPlugin(12, 12)),
    make_muc_row("GSS_greedyPlugin", "loss on old classes", lambda: stock.GSS_greedyPlugin(48, 1, [3, 8, 8])),
    # MIR omits the classes of the latest batch from its buffer, so it first replays in the third stage.
    make_muc_row("MIRPlugin", "loss on old classes", lambda: stock.MIRPlugin(4, 12, 8), stage_count=3),
    make_muc_row("RARPlugin", "loss on old classes", lambda: stock.RARPlugin(12, 12)),
    make_muc_row("GenerativeReplayPlugin", "loss on old classes", make_generative_replay),
    Row(
        "GenerativeReplayPlugin (weighted)",
        methods=(),
        reject=partial(reject_plugin, lambda *_: [make_generative_replay(is_weighted_replay=True)]),
    ),
    Row(
        "TrainGeneratorAfterExpPlugin",
        "trains the generator on each experience",
        check_generator_training,
        MUC_METHODS,
        partial(reject_plugin, lambda *_: [stock.TrainGeneratorAfterExpPlugin()]),
    ),
    make_rejected_row(
        stock.BiCPlugin,
        naive_failure="verbose",
        reproduce_failure=lambda: train_stages("naive", lambda *_: [stock.BiCPlugin(40)]),
    ),
    *map(make_rejected_row, [stock.GDumbPlugin, stock.FromScratchTrainingPlugin]),
    *map(make_rejected_row, [stock.CWRStarPlugin, stock.CoPEPlugin]),
    *map(make_rejected_row, [stock.CurrentDataNCMUpdate, stock.MemoryNCMUpdate, stock.NCMOracle]),
    *map(make_rejected_row, [stock.CurrentDataFeCAMUpdate, stock.MemoryFeCAMUpdate, stock.FeCAMOracle]),
]
