"""The token cache avoids repeated encoding without changing results."""

import pickle

import pytest
import torch

from avalanche_esn_muc import ESNModel, TokenCache
from avalanche_esn_muc.esn.cached_encoder import CachedEncoder
from avalanche_esn_muc.utils.rng import fork_seeded_rng
from tests.support import (
    CallbackPlugin,
    assert_identical,
    load_images_and_labels,
    make_benchmark,
    make_model,
    make_nc_benchmark,
    make_strategy,
    train_strategy,
)

IMAGE_COUNT = 48
IMAGE_BYTES = 5 * 24 * 2
# With one batch per epoch, the order of the images does not matter.
FULL_BATCH = {"train_mb_size": 24}


def record_encoded_batch_sizes(model):
    """Return a list that receives the size of each batch that the backbone encodes."""
    sizes = []
    model.encoder.vit.patch_embed.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    return sizes


def train_and_count_encoded_images(model=None, benchmark=None, **options):
    model, benchmark = model or make_model("esn"), benchmark or make_nc_benchmark()
    sizes, strategy = record_encoded_batch_sizes(model), make_strategy("esn", model, **options)
    for experience in benchmark.train_stream:
        strategy.train(experience)
        strategy.eval(benchmark.test_stream)
    return sum(sizes), strategy


def make_augmented_benchmark():
    return make_benchmark([[0, 1], [2, 3]], train=(lambda x: x + torch.randn_like(x), None), eval=(lambda x: x, None))


def assert_same_model(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), atol=1e-4, rtol=0)


def test_each_image_is_encoded_once_and_training_tokens_are_released():
    count, strategy = train_and_count_encoded_images(train_epochs=5)
    assert count == 2 * IMAGE_COUNT
    assert len(strategy.cache) == IMAGE_COUNT


@pytest.mark.parametrize(("views", "passes"), [(1, 1), (3, 3), (9, 4), (None, 4 + 0.5)])
def test_each_view_is_encoded_once(views, passes):
    count, _ = train_and_count_encoded_images(benchmark=make_augmented_benchmark(), views=views, train_epochs=4)
    assert count == (passes + 1) * IMAGE_COUNT


def test_mb_x_contains_current_view_and_reading_it_has_no_effect():
    benchmark, pixel_sums = make_augmented_benchmark(), []
    recorder = CallbackPlugin(before_forward=lambda s: pixel_sums.append(s.mb_x.sum(dim=(1, 2, 3)).sort().values))
    options = {"benchmark": benchmark, "views": 2, "train_epochs": 4, "train_mb_size": 24}
    count, recorded_strategy = train_and_count_encoded_images(plugins=[recorder], **options)
    assert pixel_sums[0].equal(load_images_and_labels(benchmark.train_stream[0])[0].sum(dim=(1, 2, 3)).sort().values)
    assert (
        pixel_sums[0].equal(pixel_sums[2])
        and pixel_sums[1].equal(pixel_sums[3])
        and not pixel_sums[0].equal(pixel_sums[1])
    )
    assert count == 3 * IMAGE_COUNT
    assert_identical(recorded_strategy.model, train_and_count_encoded_images(**options)[1].model)


@pytest.mark.parametrize(
    "modify_images",
    [
        lambda s: s.mb_x.neg_(),
        lambda s: s.mbatch.__setitem__(0, -s.mb_x),
        lambda s: setattr(s, "mbatch", [-s.mbatch[0], *s.mbatch[1:]]),
    ],
)
def test_images_modified_by_plugin_are_used(modify_images):
    cached, uncached = (
        train_strategy("esn", views=views, plugins=[CallbackPlugin(before_forward=modify_images)], **FULL_BATCH)
        for views in (1, None)
    )
    assert_same_model(cached, uncached)
    assert len(cached.cache) == 0
    with pytest.raises(AssertionError):
        assert_same_model(cached, train_strategy("esn", **FULL_BATCH))


def test_cached_training_matches_uncached_training():
    assert_same_model(train_strategy("esn", **FULL_BATCH), train_strategy("esn", views=None, **FULL_BATCH))


def test_cached_encoder_samples_same_tokens_as_model():
    model, images = make_model("esn", tokens_per_step=2), torch.randn(4, 3, 8, 8)
    with fork_seeded_rng(0):
        cached = CachedEncoder(model, TokenCache()).encode(images, keep=True)
    with fork_seeded_rng(0):
        assert cached.equal(model.encode(images))


@pytest.mark.parametrize(
    ("memory", "disk", "is_encoded_once"), [(0, 10**6, True), (10, 10**6, True), (5, 5, False), (0, 0, False)]
)
def test_capacities_are_respected_and_do_not_affect_results(memory, disk, is_encoded_once):
    cache, cache_sizes = TokenCache(memory_bytes=memory * IMAGE_BYTES, disk_bytes=disk * IMAGE_BYTES), []
    recorder = CallbackPlugin(after_training_epoch=lambda s: cache_sizes.append(len(cache)))
    count, strategy = train_and_count_encoded_images(
        benchmark=make_augmented_benchmark(), views=2, cache=cache, plugins=[recorder]
    )
    assert max(cache_sizes) <= memory + disk and (count == 3 * IMAGE_COUNT) == is_encoded_once
    assert_same_model(strategy, train_and_count_encoded_images(benchmark=make_augmented_benchmark(), views=2)[1])


def test_cache_directory_is_reused_across_runs_and_seeds(tmp_path):
    _, first = train_and_count_encoded_images(cache=tmp_path)
    count, second_run = train_and_count_encoded_images(cache=tmp_path)
    assert count == train_and_count_encoded_images(cache=tmp_path, seed=1)[0] == 0
    assert_identical(second_run.model, first.model)


def test_disk_capacity_includes_existing_files(tmp_path):
    for _ in range(2):
        train_and_count_encoded_images(cache=TokenCache(tmp_path, disk_bytes=10 * IMAGE_BYTES))
        assert 0 < sum(file.stat().st_size for file in tmp_path.rglob("*.tokens")) <= 10 * IMAGE_BYTES


def test_cache_key_depends_on_transform_backbone_and_precision(tmp_path):
    stages, other_weights = [[0, 1], [2, 3]], make_model("esn")
    other_weights.encoder.vit.pos_embed.data[0, 0, 0] += 1e-3
    other_heads = make_model("esn")
    other_heads.encoder.vit.blocks[0].attn.num_heads, other_heads.encoder.vit.blocks[0].attn.head_dim = 4, 6
    for model, benchmark in [
        (None, make_benchmark(stages)),
        (None, make_benchmark(stages, eval=(torch.nn.Tanh(), None))),
        (other_weights, make_benchmark(stages)),
        (other_heads, make_benchmark(stages)),
        (make_model("esn", precision="bfloat16"), make_benchmark(stages)),
    ]:
        assert train_and_count_encoded_images(model, benchmark, cache=tmp_path)[0] == 2 * IMAGE_COUNT


@pytest.mark.parametrize("train_prompts", ["first", "every"])
def test_evaluation_reflects_updated_prompts(train_prompts):
    benchmark, model, differences = make_nc_benchmark(), make_model("esn", prompts=2, train_prompts=train_prompts), []

    def record_difference(strategy):
        if model.stages:
            differences.append((strategy.mb_prediction.logits - model.predict(strategy.mb_x).logits).abs().max())

    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    strategy = make_strategy(
        "esn", model, optimizer=optimizer, eval_every=1, plugins=[CallbackPlugin(after_eval_forward=record_difference)]
    )
    for experience in benchmark.train_stream:
        strategy.train(experience, eval_streams=[benchmark.test_stream])
        strategy.eval(benchmark.test_stream)
    assert max(differences) < 1e-3


def test_modified_backbone_invalidates_cache():
    count, strategy = train_and_count_encoded_images()
    sizes = record_encoded_batch_sizes(strategy.model)
    strategy.model.encoder.vit.cls_token.data += 1
    strategy.eval(make_nc_benchmark().test_stream)
    assert count == 2 * IMAGE_COUNT and sum(sizes) == IMAGE_COUNT


def test_corrupt_entries_are_recomputed(tmp_path):
    _, first = train_and_count_encoded_images(cache=tmp_path)
    empty, short, flipped, swapped, source = sorted(tmp_path.rglob("*.tokens"))[:5]
    empty.write_bytes(b"")
    short.write_bytes(short.read_bytes()[:101])
    flipped.write_bytes(bytes([flipped.read_bytes()[0] ^ 1]) + flipped.read_bytes()[1:])
    swapped.write_bytes(source.read_bytes())
    count, second_run = train_and_count_encoded_images(cache=tmp_path)
    assert count == 4 and train_and_count_encoded_images(cache=tmp_path)[0] == 0
    assert_same_model(second_run, first)


def test_full_disk_does_not_affect_results(tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("avalanche_esn_muc.data.token_cache.write_atomically", raise_disk_full)
    assert_same_model(train_strategy("esn", cache=TokenCache(tmp_path, memory_bytes=0)), train_strategy("esn"))


def test_tokens_are_excluded_from_pickle_and_model():
    _, strategy = train_and_count_encoded_images(cache=TokenCache(memory_bytes=10**6))
    copy = pickle.loads(pickle.dumps(strategy.cache))
    assert (len(strategy.cache), len(copy), copy.memory_bytes) == (IMAGE_COUNT, 0, 10**6)
    assert isinstance(strategy.model, ESNModel) and strategy.cache not in vars(strategy.model).values()


def test_cache_key_depends_on_prompts(tmp_path):
    def count_encoded_images(model):
        batch_sizes = record_encoded_batch_sizes(model)
        make_strategy("esn", model, cache=tmp_path).eval(make_nc_benchmark().test_stream)
        return sum(batch_sizes)

    modified_model = make_model("esn", prompts=2)
    modified_model.encoder.prompts.data[0, 0] += 1e-3
    models = [make_model("esn"), make_model("esn", prompts=2), modified_model, make_model("esn", prompts=2)]
    assert [count_encoded_images(model) for model in models] == [IMAGE_COUNT, IMAGE_COUNT, IMAGE_COUNT, 0]
