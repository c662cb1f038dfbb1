"""The contracts between a strategy and its plugins: protocol, order, state and resumption."""

import pytest
import torch
from avalanche.models import SimpleMLP
from avalanche.training.templates import SupervisedTemplate

from avalanche_esn_muc import (
    ExemplarPlugin,
    GaussianPlugin,
    MUCModel,
    RehearsalPlugin,
    SideClassifierPlugin,
    SideMASPlugin,
)
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from avalanche_esn_muc.training.protocol import StagedStrategyProtocol
from tests.support import (
    METHODS,
    CallbackPlugin,
    assert_identical,
    make_model,
    make_nc_benchmark,
    make_ood_images,
    make_strategy,
    train_strategy,
)

PLUGINS = {
    "RehearsalPlugin": RehearsalPlugin,
    "ExemplarPlugin": lambda: ExemplarPlugin(8, epochs=2),
    "SideClassifierPlugin": lambda: SideClassifierPlugin(make_ood_images(), epochs=2),
    "SideMASPlugin": SideMASPlugin,
    "GaussianPlugin": GaussianPlugin,
}


def make_supervised_template(plugin_names, model=None):
    model, plugins = model or make_model("muc-mas"), [PLUGINS[name]() for name in plugin_names]
    options = {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "evaluator": create_silent_evaluator}
    return SupervisedTemplate(model=model, plugins=plugins, train_mb_size=8, **options)


@pytest.mark.parametrize("method", METHODS)
def test_strategy_implements_staged_protocol(method):
    strategy = make_strategy(method)
    assert isinstance(strategy, StagedStrategyProtocol)
    assert StagedStrategyProtocol.__protocol_attrs__ <= set(dir(strategy))


@pytest.mark.parametrize("is_classifier", [False, True])
def test_documented_plugin_order_trains_on_supervised_template(is_classifier):
    model = MUCModel(SimpleMLP(4, 192, 16, drop_rate=0)) if is_classifier else None
    strategy, benchmark = make_supervised_template(PLUGINS, model), make_nc_benchmark()
    strategy.eval(benchmark.test_stream)
    for experience in benchmark.train_stream:
        strategy.train(experience)
        strategy.eval(benchmark.test_stream)
    assert not isinstance(strategy, StagedStrategyProtocol)
    accuracy = strategy.eval(benchmark.test_stream)["Final_Accuracy/eval_phase/test_stream"]
    assert accuracy >= (0.75 if is_classifier else 1) and strategy.model.feature_dim == 16


@pytest.mark.parametrize(
    "plugin_names",
    [
        ("ExemplarPlugin", "RehearsalPlugin"),
        ("SideClassifierPlugin", "ExemplarPlugin"),
        ("SideMASPlugin", "ExemplarPlugin"),
        ("SideMASPlugin", "SideClassifierPlugin"),
        ("GaussianPlugin", "ExemplarPlugin"),
    ],
)
def test_wrong_plugin_order_raises_before_training(plugin_names):
    strategy = make_supervised_template(plugin_names)
    with pytest.raises(ValueError, match=" must come after ".join(plugin_names)):
        strategy.train(make_nc_benchmark().train_stream)
    assert len(strategy.model.heads) == 0


def test_restored_model_plugin_states_and_experience_match_uninterrupted_training():
    first_experience, second_experience = make_nc_benchmark().train_stream
    strategy, restored_strategy = (make_strategy("muc-mas", exemplars=4, seed=3) for _ in range(2))
    assert strategy.get_plugin_states() == {}
    strategy.train(first_experience)
    restored_strategy.model.load_state_dict(strategy.model.state_dict())
    restored_strategy.load_plugin_states(strategy.get_plugin_states())
    restored_strategy.restore_experience(first_experience, 0)
    strategy.train(second_experience)
    restored_strategy.train(second_experience)
    assert_identical(restored_strategy.model, strategy.model)
    assert_identical(restored_strategy.get_plugin_states(), strategy.get_plugin_states())
    assert restored_strategy.stage_of_experience == {0: 0, 1: 1}


def test_duplicate_state_name_raises_value_error():
    with pytest.raises(ValueError, match="'importance' twice"):
        make_strategy("muc-mas", plugins=[SideMASPlugin()]).get_plugin_states()


def test_resume_from_epoch_skips_earlier_epochs_of_current_stage_only():
    events = []
    resumer = CallbackPlugin(before_training_exp=lambda s: len(s.model.heads) == 1 and s.resume_from_epoch(2))
    recorder = CallbackPlugin(
        before_training_exp=lambda s: events.append(f"start at {s.clock.train_exp_epochs}"),
        before_training_epoch=lambda s: events.append(s.clock.train_exp_epochs),
    )
    train_strategy("esn", plugins=[resumer, recorder], train_epochs=3)
    assert events == ["start at 2", 2, "start at 0", 0, 1, 2]
