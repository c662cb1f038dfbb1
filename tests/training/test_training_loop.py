"""The edge cases of Avalanche's training loop and streams, for every strategy."""

import random

import numpy as np
import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.training.plugins import EarlyStoppingPlugin, LRSchedulerPlugin
from torch.optim import SGD, Adam, lr_scheduler

from avalanche_esn_muc import ESN, MUCLwF
from avalanche_esn_muc.models.heads import MASKED_LOGIT
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.utils.device import choose_device, choose_precision
from tests.support import (
    METHODS,
    CallbackPlugin,
    assert_identical,
    copy_state,
    make_benchmark,
    make_model,
    make_nc_benchmark,
    make_strategy,
    train_strategy,
)

parametrize_method = pytest.mark.parametrize("method", METHODS)


def record_learning_rates(method, model, optimizer, plugins=(), epochs=4):
    learning_rates = []
    recorder = CallbackPlugin(
        before_training_exp=lambda s: learning_rates.append([]),
        before_update=lambda s: learning_rates[-1].append([group["lr"] for group in s.optimizer.param_groups]),
    )
    options = {"optimizer": optimizer, "train_epochs": epochs, "train_mb_size": 24}
    train_strategy(method, make_nc_benchmark(6, 3), model, plugins=[*plugins, recorder], **options)
    return np.array(learning_rates)


@parametrize_method
def test_parameter_groups_and_learning_rates_are_preserved_across_stages(method):
    model = make_model(method)
    first, *rest = model.parameters()
    optimizer = Adam([{"params": [first], "lr": 0.001}, {"params": rest, "lr": 0.002}, {"params": [], "lr": 0.03}])
    learning_rates = record_learning_rates(method, model, optimizer)
    assert learning_rates[:, 0].tolist() == [[0.001, 0.002, 0.03]] * 3
    assert set(optimizer.param_groups[2]["params"]) == set(model.heads.parameters())
    assert optimizer.param_groups[0]["params"] == [first]


@parametrize_method
def test_each_stage_starts_with_empty_optimizer_state(method):
    sizes = []
    train_strategy(
        method, plugins=[CallbackPlugin(before_training_epoch=lambda s: sizes.append(len(s.optimizer.state)))]
    )
    assert sizes[0] == sizes[2] == 0 and sizes[1] > 0


@parametrize_method
@pytest.mark.parametrize("epochs", [10, 20])
def test_default_schedule_restarts_and_scales_with_epochs(method, epochs):
    progress_fractions = np.arange(epochs) / epochs
    cosine_rates, multistep_rates = (
        0.005 * (1 + np.cos(np.pi * progress_fractions)),
        0.1 * 0.1 ** np.searchsorted([0.6, 0.8, 0.9], progress_fractions, "right"),
    )
    for stage in record_learning_rates(method, None, None, epochs=epochs):
        np.testing.assert_allclose(stage[:, 0], cosine_rates if method.startswith("esn") else multistep_rates)


SCHEDULERS = {
    "steps": lambda o: lr_scheduler.MultiStepLR(o, [3], 0.5),
    "linear": lambda o: lr_scheduler.LinearLR(o, 0.25, total_iters=3),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.5, total_iters=2), lr_scheduler.ExponentialLR(o, 0.5)], [2]
    ),
}


@parametrize_method
@pytest.mark.parametrize("name", SCHEDULERS)
def test_user_scheduler_replaces_default_and_restarts(method, name):
    reference_optimizer, expected = SGD([torch.zeros(1)], 0.02), []
    scheduler = SCHEDULERS[name](reference_optimizer)
    for _ in range(4):
        expected.append([reference_optimizer.param_groups[0]["lr"]])
        reference_optimizer.step()
        scheduler.step()
    model = make_model(method)
    optimizer = SGD(model.parameters(), 0.02)
    learning_rates = record_learning_rates(method, model, optimizer, [LRSchedulerPlugin(SCHEDULERS[name](optimizer))])
    np.testing.assert_allclose(learning_rates, [expected] * 3)


@parametrize_method
def test_learning_rate_set_by_plugin_is_used(method):
    setter = CallbackPlugin(before_training_epoch=lambda s: s.optimizer.param_groups[0].update(lr=0.007))
    assert set(record_learning_rates(method, None, None, [setter]).flat) == {0.007}


@parametrize_method
def test_evaluation_does_not_modify_model(method):
    benchmark, strategy = make_nc_benchmark(6, 3), make_strategy(method)
    strategy.eval(benchmark.test_stream)
    assert len(strategy.model.heads) == 0
    strategy.train(benchmark.train_stream[0])
    before = copy_state(strategy.model)
    strategy.eval(benchmark.test_stream)
    assert_identical(strategy.model, before)
    assert strategy.model.eval()(torch.zeros(1, 3, 8, 8)).shape == (1, 2)


@parametrize_method
@pytest.mark.parametrize(("every", "mode"), [(0, "epoch"), (1, "epoch"), (2, "iteration")])
def test_periodic_evaluation_has_no_effect_and_ends_with_final_model(method, every, mode):
    benchmark, records = make_nc_benchmark(), []
    recorder = CallbackPlugin(after_eval=lambda s: records.append(copy_state(s.model)))
    strategy = make_strategy(method, eval_every=every, peval_mode=mode, plugins=[recorder])
    strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])
    assert_identical(strategy.model, train_strategy(method).model)
    assert_identical(records[-1], strategy.model)


@parametrize_method
def test_stage_depends_on_seed_and_preserves_global_rng_state(method):
    benchmark, strategy = make_nc_benchmark(), make_strategy(method)
    for experience in benchmark.train_stream:
        torch.rand(3)
        states = torch.get_rng_state(), random.getstate()
        strategy.train(experience)
        strategy.eval(benchmark.test_stream)
        assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[1]
    assert_identical(strategy.model, train_strategy(method).model)
    with pytest.raises(AssertionError):
        assert_identical(strategy.model, train_strategy(method, seed=1).model)


@parametrize_method
@pytest.mark.parametrize("hook", ["after_train_dataset_adaptation", "before_training_exp"])
def test_dataset_replaced_by_plugin_is_used(method, hook):
    sizes = []

    def replace_dataset(strategy):
        strategy.adapted_dataset = strategy.adapted_dataset.subset(range(0, 24, 3))

    train_strategy(
        method, plugins=[CallbackPlugin(**{hook: replace_dataset}, before_forward=lambda s: sizes.append(len(s.mb_y)))]
    )
    assert sizes == [8] * 4


@parametrize_method
def test_each_hook_fires_once_and_epochs_start_at_zero(method):
    events = []
    recorder = CallbackPlugin(
        before_training_exp=lambda s: events.append("start"),
        after_training_epoch=lambda s: events.append(s.clock.train_exp_epochs),
        after_training_exp=lambda s: events.append("end"),
    )
    train_strategy(method, plugins=[recorder])
    assert events == ["start", 0, 1, "end"] * 2


@parametrize_method
def test_stop_in_last_epoch_does_not_skip_next_stage(method):
    stopper = CallbackPlugin(after_training_epoch=lambda s: s.clock.train_exp_epochs == 1 and s.stop_training())
    assert_identical(train_strategy(method, plugins=[stopper]).model, train_strategy(method).model)


@parametrize_method
def test_early_stopping_uses_metrics_of_current_stage_only(method):
    benchmark, stopper, best_values = make_nc_benchmark(), EarlyStoppingPlugin(2, "test_stream", "Final_Accuracy"), []
    recorder = CallbackPlugin(
        before_training_epoch=lambda s: s.clock.train_exp_epochs == 0 and best_values.append(stopper.best_val)
    )
    strategy = make_strategy(method, plugins=[stopper, recorder], eval_every=1, train_epochs=40)
    for train, test in zip(benchmark.train_stream, benchmark.test_stream, strict=True):
        strategy.train(train, eval_streams=[[test]])
        assert 2 < strategy.clock.train_exp_epochs < 40
    assert best_values == [None, None] and len(strategy.model.heads) == 2


@parametrize_method
@pytest.mark.parametrize("eval_every", [-1, 0])
def test_train_accepts_generator_of_experiences(method, eval_every):
    strategy = make_strategy(method, eval_every=eval_every)
    strategy.train(experience for experience in make_nc_benchmark().train_stream)
    assert_identical(strategy.model, train_strategy(method).model)


@parametrize_method
def test_online_stream_raises_value_error(method):
    strategy = make_strategy(method)
    with pytest.raises(ValueError, match="online streams"):
        strategy.train(split_online_stream(make_nc_benchmark().train_stream, 8))
    assert len(strategy.model.heads) == 0


@parametrize_method
def test_eval_omits_metrics_of_earlier_calls(method):
    benchmark = make_nc_benchmark()
    strategy = train_strategy(method, benchmark)
    strategy.eval(benchmark.train_stream)
    assert {name.split("/")[2] for name in strategy.eval(benchmark.test_stream)} == {"test_stream"}


@parametrize_method
def test_old_classes_have_logits_in_train_mode_only_for_external_plugins(method):
    benchmark, external_plugin, outputs = make_nc_benchmark(), CallbackPlugin(), []
    for plugins in ([], [external_plugin]):
        strategy = make_strategy(method, plugins=plugins)
        observer = Plugin()
        observer.before_backward = lambda strategy: outputs.append(strategy.mb_output)
        strategy.plugins.append(observer)
        strategy.train(benchmark.train_stream)
    default_output, full_output = outputs[len(outputs) // 2 - 1], outputs[-1]
    assert (default_output[:, :2] == MASKED_LOGIT).all() and default_output[:, 2:].equal(full_output[:, 2:])
    assert full_output.abs().max() < 100 and strategy.model.train()(torch.randn(4, 3, 8, 8)).abs().max() < 100


@parametrize_method
def test_nan_loss_restores_epoch_start_and_retry_restarts_stage(method):
    benchmark, epoch_states = make_nc_benchmark(), []

    def inject_nan(strategy):
        if strategy.clock.train_iterations == 7:
            strategy.loss = strategy.loss * torch.nan

    plugin = CallbackPlugin(
        before_backward=inject_nan, after_training_epoch=lambda s: epoch_states.append(copy_state(s.model))
    )
    strategy = make_strategy(method, plugins=[plugin])
    with pytest.raises(FloatingPointError, match="epoch 1 of stage 1"):
        strategy.train(benchmark.train_stream)
    assert_identical(strategy.model, epoch_states[-1])
    strategy.train(benchmark.train_stream[1])
    assert_identical(strategy.model, train_strategy(method).model)


@parametrize_method
def test_plugin_list_of_caller_is_not_modified(method):
    plugins = [CallbackPlugin()]
    make_strategy(method, plugins=plugins)
    assert len(plugins) == 1


@parametrize_method
def test_single_class_stage_warns_unless_strategy_has_readout(method, recwarn):
    train_strategy(method, make_benchmark([[0, 1], [2]]))
    assert any("only class 2" in str(warning.message) for warning in recwarn) != method.endswith("plus")


@parametrize_method
def test_bfloat16_is_close_to_float32(method):
    model, images = (
        train_strategy(method, model=make_model(method, precision="bfloat16")).model.eval(),
        torch.randn(4, 3, 8, 8),
    )
    bfloat16_logits = model.predict(images).logits
    model.precision = "float32"
    assert bfloat16_logits.dtype == torch.float32 and not bfloat16_logits.equal(model.predict(images).logits)
    torch.testing.assert_close(bfloat16_logits, model.predict(images).logits, atol=0.1, rtol=0.05)


def test_invalid_arguments_raise_errors_that_name_them():
    with pytest.raises(TypeError, match="must be ESNModel"):
        ESN(model=make_model("muc-lwf"))
    with pytest.raises(TypeError, match="train_epoch"):
        ESN(model=make_model("esn"), train_epoch=3)
    with pytest.raises(ValueError, match="train_epochs must be at least 1"):
        ESN(model=make_model("esn"), train_epochs=0)
    with pytest.raises(ValueError, match="ood_data"):
        MUCLwF(model=make_model("muc-lwf"))
    with pytest.raises(ValueError, match="not a device"):
        choose_device("gpu")
    with pytest.raises(ValueError, match="precision must be"):
        choose_precision("float16", torch.device("cpu"))


@parametrize_method
def test_interrupted_stage_is_kept_when_training_continues(method):
    benchmark = make_nc_benchmark()
    strategy = make_strategy(
        method, plugins=[CallbackPlugin(after_training_exp=lambda s: 1 / (len(s.model.heads) - 1))]
    )
    with pytest.raises(ZeroDivisionError):
        strategy.train(benchmark.train_stream[0])
    strategy.train(benchmark.train_stream[1])
    assert_identical(strategy.model, train_strategy(method).model)
