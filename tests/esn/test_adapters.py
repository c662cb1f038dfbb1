"""The forward pass of adapters, and their training before the first stage."""

import pytest
import torch
from avalanche.training.templates import SupervisedTemplate
from torch.nn import functional as F

from avalanche_esn_muc import AdapterPlugin, load_model, save_model
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from tests.support import (
    CallbackPlugin,
    assert_identical,
    copy_state,
    load_images_and_labels,
    make_benchmark,
    make_model,
    make_nc_benchmark,
    make_strategy,
    train_strategy,
)

parametrize_method = pytest.mark.parametrize("method", ["esn", "esn-plus"])


def make_adapter_model(**options):
    return make_model("esn", adapters=True, **options)


def test_adapter_adds_scaled_bottleneck_that_is_initially_zero():
    model, images = make_adapter_model().eval(), torch.randn(3, 3, 8, 8)
    assert model.encode(images).equal(make_model("esn").eval().encode(images))
    vit, (adapter,) = model.encoder.vit, model.encoder.adapters
    adapter.up.weight.normal_()
    tokens = vit._pos_embed(vit.patch_embed(images))
    hidden = (F.layer_norm(tokens, [24]) @ adapter.down.weight.T).clamp(min=0)
    expected = F.layer_norm(vit.blocks[0](tokens) + 0.1 * hidden @ adapter.up.weight.T, [24])
    torch.testing.assert_close(model.encode(images).float(), expected, atol=5e-3, rtol=0)


def test_training_increases_class_margin():
    benchmark = make_benchmark([[7, 2, 11, 0, 4, 9]], per_class=24)
    images, labels = load_images_and_labels(benchmark.test_stream[0])

    def compute_margin(model):
        features = F.normalize(model.eval().encode(images)[:, 0].float())
        similarities, is_same_class = features @ features.T, labels[:, None] == labels
        return similarities[is_same_class].mean() - similarities[~is_same_class].mean()

    assert compute_margin(train_strategy("esn", benchmark, make_adapter_model()).model) > 1.05 * compute_margin(
        make_adapter_model()
    )


@parametrize_method
def test_only_adapters_change_and_only_before_first_stage(method):
    model, encoder_states = make_adapter_model(), []
    vit = copy_state(model.encoder.vit)
    train_strategy(
        method,
        model=model,
        plugins=[CallbackPlugin(before_training_exp=lambda _: encoder_states.append(copy_state(model.encoder)))],
    )
    assert model.encoder.adapters[0].up.weight.any()
    assert_identical(model.encoder, encoder_states[0])
    assert_identical(model.encoder.vit, vit)
    assert all(not value.requires_grad and value.grad is None for value in model.encoder.parameters())


@pytest.mark.parametrize(("steps", "expected_step_count"), [(3, 3), (200, 20)])
def test_training_stops_at_step_limit_or_after_ten_epochs(steps, expected_step_count):
    model, passes = make_adapter_model(), []
    model.encoder.adapters[0].register_forward_hook(lambda _, __, output: passes.append(output.requires_grad))
    train_strategy("esn", model=model, adapter_steps=steps)
    assert sum(passes) == expected_step_count


@parametrize_method
def test_cached_tokens_use_trained_adapters(method, tmp_path):
    benchmark = make_nc_benchmark()
    strategy = make_strategy(method, make_adapter_model(), cache=tmp_path)
    strategy.eval(benchmark.test_stream)
    strategy.train(benchmark.train_stream)
    outputs = []
    strategy.plugins.append(CallbackPlugin(after_eval_forward=lambda strategy: outputs.append(strategy.mb_output)))
    strategy.eval(benchmark.test_stream[0])
    torch.testing.assert_close(outputs[0], strategy.model.eval()(load_images_and_labels(benchmark.test_stream[0])[0]))


def test_interrupted_first_stage_restarts():
    def interrupt_training(*_):
        if model.encoder.adapters[0].up.weight.any():
            raise KeyboardInterrupt

    model = make_adapter_model()
    hook, strategy = model.encoder.register_forward_hook(interrupt_training), make_strategy("esn-plus", model)
    with pytest.raises(KeyboardInterrupt):
        strategy.train(make_nc_benchmark().train_stream)
    hook.remove()
    strategy.train(make_nc_benchmark().train_stream)
    assert_identical(model, train_strategy("esn-plus", model=make_adapter_model()).model)


def test_saved_model_keeps_adapters_and_resumes_training(tmp_path):
    benchmark, strategy = make_nc_benchmark(), make_strategy("esn-plus", make_adapter_model())
    strategy.train(benchmark.train_stream[0])
    save_model(strategy.model, tmp_path)
    loaded = load_model(tmp_path)
    make_strategy("esn-plus", loaded).train(benchmark.train_stream[1])
    strategy.train(benchmark.train_stream[1])
    assert_identical(loaded, strategy.model)


def test_plugin_works_on_supervised_template_with_prompts():
    model = make_adapter_model(prompts=2)
    options = {"optimizer": torch.optim.SGD(model.parameters(), 0.01), "evaluator": create_silent_evaluator}
    SupervisedTemplate(model=model, plugins=[AdapterPlugin(2)], **options).train(make_nc_benchmark().train_stream)
    assert model.encoder.adapters[0].up.weight.any()


def test_zero_steps_raise_value_error():
    with pytest.raises(ValueError, match="steps must be at least 1"):
        make_strategy("esn", adapter_steps=0)
