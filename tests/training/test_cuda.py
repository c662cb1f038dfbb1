"""Training on a CUDA device. The tests of runs, the command line and the docs also use one if available."""

import pytest
import timm
import torch

from avalanche_esn_muc import ESNDERModel, ESNVPTModel, TokenCache, load_model, save_model
from avalanche_esn_muc.training.metrics import create_default_evaluator
from tests.support import (
    METHODS,
    CallbackPlugin,
    load_images_and_labels,
    make_model,
    make_nc_benchmark,
    make_strategy,
    make_tiny_vit,
    train_strategy,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

VARIANTS = {
    **{method: (method, lambda method=method, **options: make_model(method, **options), {}) for method in METHODS},
    "adapters": ("esn", lambda **options: make_model("esn", adapters=True, **options), {"adapter_steps": 4}),
    "prompts": ("esn", lambda **options: make_model("esn", prompts=2, **options), {}),
    "sampled tokens": ("esn", lambda **options: make_model("esn", tokens_per_step=2, **options), {}),
    "fresh views": ("esn", lambda **options: make_model("esn", **options), {"views": None}),
    "vpt": ("esn", lambda **options: ESNVPTModel(make_tiny_vit(), prompts=3, **options), {}),
    "der": ("esn", lambda **options: ESNDERModel(timm.create_model("test_resnet", num_classes=0), **options), {}),
    "one stage": ("muc-lwf", lambda **options: make_model("muc-lwf", **options), {"one_stage": True}),
    "exemplars": ("muc-mas", lambda **options: make_model("muc-mas", **options), {"exemplars": 8}),
}


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", VARIANTS)
def test_model_trained_on_cuda_predicts_same_on_cpu(name, precision, tmp_path):
    (method, factory, options), benchmark = VARIANTS[name], make_nc_benchmark()
    strategy = make_strategy(method, factory(precision=precision), device="cuda", train_epochs=30, **options)
    strategy.train(benchmark.train_stream[0])
    assert strategy.eval(benchmark.test_stream[0])["Final_Accuracy/eval_phase/test_stream"] >= 0.9
    strategy.train(benchmark.train_stream[1])
    model, (images, _) = strategy.model.eval(), load_images_and_labels(benchmark.test_stream[1])
    assert all(value.is_cuda for value in model.state_dict().values())
    save_model(model, tmp_path)
    loaded = load_model(tmp_path, None if method.startswith("esn") else factory().extractor)
    cuda_prediction, cpu_prediction = model.predict(images.cuda()), loaded.predict(images)
    error = (cuda_prediction.logits.cpu() - cpu_prediction.logits).norm() / cpu_prediction.logits.norm()
    assert error < (1e-3 if precision == "float32" else 0.05)
    assert cuda_prediction.scores.argmax(dim=1).cpu().equal(cpu_prediction.scores.argmax(dim=1))


@pytest.mark.parametrize("method", METHODS)
def test_cuda_training_matches_cpu_training(method):
    # Side classifiers sample their batches from the device's generator.
    options = {} if method.startswith("esn") else {"side_classifiers": 0}
    cuda_model, cpu_model = (
        train_strategy(method, model=make_model(method, **options), device=d).model for d in ("cuda", "cpu")
    )
    images, _ = load_images_and_labels(make_nc_benchmark().test_stream[0])
    torch.testing.assert_close(cuda_model.cpu().eval()(images), cpu_model.eval()(images), atol=0.02, rtol=0.01)


def test_device_disk_and_disabled_cache_give_same_model(tmp_path):
    caches = [None, TokenCache(tmp_path, memory_bytes=0), tmp_path, TokenCache(memory_bytes=0, disk_bytes=0)]
    first, *others = (train_strategy("esn", device="cuda", cache=cache).model.state_dict() for cache in caches)
    for other in others:
        torch.testing.assert_close(other, first, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("method", METHODS)
def test_training_step_does_not_synchronize(method):
    strategy = make_strategy(method, device="cuda", evaluator=create_default_evaluator)
    strategy.plugins.insert(
        0, CallbackPlugin(before_training_iteration=lambda _: torch.cuda.set_sync_debug_mode("error"))
    )
    strategy.plugins.append(
        CallbackPlugin(after_training_iteration=lambda _: torch.cuda.set_sync_debug_mode("default"))
    )
    try:
        strategy.train(make_nc_benchmark().train_stream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(strategy.model.heads) == 2
