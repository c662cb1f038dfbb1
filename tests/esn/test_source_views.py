"""Tokens that are keyed by the source bytes of an image and its transform."""

import pytest
import torch
from avalanche.benchmarks import nc_benchmark

from avalanche_esn_muc import Preprocessing, TokenCache
from avalanche_esn_muc.data import batch_transforms, token_cache
from tests.data.test_device_loader import PILDataset
from tests.esn.test_token_cache import train_and_count_encoded_images
from tests.support import CallbackPlugin, assert_identical

IMAGE_COUNT = 16
TRANSFORM = Preprocessing(size=(8, 8)).eval_transform


def make_source_benchmark(transform=TRANSFORM):
    """Return a benchmark of 6x6 images, which `TRANSFORM` enlarges."""
    train_set = PILDataset(IMAGE_COUNT, lambda image, _: image.crop((0, 0, 6, 6)))
    test_set = PILDataset(IMAGE_COUNT, lambda image, _: image.crop((6, 6, 12, 12)))
    return nc_benchmark(train_set, test_set, 2, False, seed=0, train_transform=transform, eval_transform=transform)


def run_and_count(transform=TRANSFORM, **options):
    return train_and_count_encoded_images(benchmark=make_source_benchmark(transform), **options)


def test_results_equal_those_of_per_image_transforms():
    (count, batched), (_, per_image) = run_and_count(), run_and_count(lambda image: TRANSFORM(image))
    assert count == 2 * IMAGE_COUNT
    assert_identical(batched.model, per_image.model)
    assert str(batched.evaluator.get_last_metrics()) == str(per_image.evaluator.get_last_metrics())


def test_warm_cache_resizes_no_batch(tmp_path, monkeypatch):
    run_and_count(cache=tmp_path)
    batch_sizes, resize_crops = [], batch_transforms.resize_crops

    def record_and_resize(pixels, *arguments):
        batch_sizes.append(len(pixels))
        return resize_crops(pixels, *arguments)

    monkeypatch.setattr(batch_transforms, "resize_crops", record_and_resize)
    assert run_and_count(cache=tmp_path, seed=1)[0] == 0
    # One image per dataset is resized to find the output size.
    assert set(batch_sizes) == {1} and len(batch_sizes) < IMAGE_COUNT


@pytest.mark.parametrize("options", [{"mean": (0.5, 0.5, 0.5001)}, {"std": (1, 1, 1)}, {"resize": 9}])
def test_other_transform_misses_the_cache(options, tmp_path):
    run_and_count(cache=tmp_path)
    assert run_and_count(Preprocessing(size=(8, 8), **options).eval_transform, cache=tmp_path)[0] == 2 * IMAGE_COUNT


def test_reading_images_encodes_nothing_and_modifying_them_takes_effect():
    def compare_with_model(strategy):
        torch.testing.assert_close(strategy.mb_output[:, :2], strategy.model(strategy.mb_x)[:, :2], atol=1e-3, rtol=0)

    reader = CallbackPlugin(before_forward=lambda each: each.mb_x, before_eval_forward=lambda each: each.mb_x)
    count, strategy = run_and_count(plugins=[reader])
    assert count == 2 * IMAGE_COUNT
    strategy.plugins.append(
        CallbackPlugin(before_eval_forward=lambda each: each.mb_x.neg_(), after_eval_forward=compare_with_model)
    )
    strategy.eval(make_source_benchmark().test_stream)


def test_memory_tier_grows_to_its_capacity_and_keeps_its_entries(monkeypatch):
    monkeypatch.setattr(token_cache, "MIN_SLOT_COUNT", 2)
    tokens = torch.randn(30, 3, 4).half()
    keys = [f"{index:032x}" for index in range(len(tokens))]
    cache = TokenCache(memory_bytes=21 * tokens[0].nbytes, disk_bytes=0)
    cache.use_encoder("encoder", 4, torch.device("cpu"))
    for key, entry in zip(keys, tokens, strict=True):
        cache.put(key, entry)
    storage, slots = cache.locate(keys[:21])
    assert len(storage) == 21 and storage[slots].equal(tokens[:21])
    assert cache.locate(keys[20:22]) is None
