"""Labels travel with their samples, and sample formats and loader arguments are honored or rejected."""

from unittest.mock import Mock

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_classification_dataset, make_avalanche_dataset
from torch.nn import functional as F
from torch.utils.data import StackDataset, default_collate
from torchvision.transforms import v2

from avalanche_esn_muc.data.batches import get_targets
from tests.support import METHODS, CallbackPlugin, Patterns, make_benchmark, make_image, make_model, make_strategy

parametrize_method = pytest.mark.parametrize("method", METHODS)
STAGES = [[0, 1], [2, 3]]


def make_stream_benchmark(create_dataset):
    datasets = [create_dataset(Patterns(class_ids)) for class_ids in STAGES]
    return benchmark_from_datasets(train=datasets, test=datasets)


def make_dataset(targets, *columns, **named_columns):
    dataset = StackDataset(*columns, **named_columns)
    dataset.targets = targets
    return as_classification_dataset(dataset)


def assert_learns_each_stage(method, benchmark, **arguments):
    """Assert that the newest head and any readout classify their stage's images. Return the model."""
    strategy = make_strategy(method, train_epochs=12 if method == "esn" else 3, train_mb_size=8)
    for index, experience in enumerate(benchmark.train_stream):
        strategy.train(experience, **arguments)
        if index == 0 or method.endswith("plus"):
            assert strategy.eval(benchmark.test_stream)["Accuracy_Matrix/eval_phase/test_stream"][-1, index] > 0.9
    return strategy.model


def collate_reversed(samples):
    return default_collate(samples[::-1])


def collate_mixup(samples):
    return v2.MixUp(alpha=0.2, num_classes=6)(*default_collate(samples))


@parametrize_method
def test_heads_and_readouts_follow_relabeled_samples(method):
    benchmark = make_stream_benchmark(
        lambda data: make_dataset(data.targets, data.images, [9 - y for y in data.targets])
    )
    assert [head.class_ids for head in assert_learns_each_stage(method, benchmark).stages] == [[8, 9], [6, 7]]


@pytest.mark.parametrize("seed", range(3))
def test_targets_follow_samples_when_attribute_is_unrelated(seed):
    labels = torch.randint(5, (60,), generator=torch.Generator().manual_seed(seed))
    assert get_targets(make_dataset([index % 4 for index in range(60)], torch.zeros(60, 2), labels)).equal(labels)


@parametrize_method
@pytest.mark.parametrize("collate_fn", [collate_reversed, collate_mixup])
def test_dataset_collate_fn_keeps_labels_aligned(method, collate_fn):
    assert_learns_each_stage(
        method,
        make_stream_benchmark(
            lambda data: make_avalanche_dataset(as_classification_dataset(data), collate_fn=collate_fn)
        ),
    )


@pytest.mark.parametrize("method", ["esn-plus", "muc-plus"])
def test_dict_samples_train_with_collate_fn_that_returns_tensors(method):
    def create_dataset(data):
        dataset = make_dataset(data.targets, image=data.images, label=data.targets)
        return make_avalanche_dataset(dataset, collate_fn=lambda samples: list(default_collate(samples).values()))

    assert_learns_each_stage(method, make_stream_benchmark(create_dataset))


@parametrize_method
def test_one_hot_targets_train(method):
    assert_learns_each_stage(
        method,
        make_stream_benchmark(
            lambda data: make_dataset(data.targets, data.images, F.one_hot(torch.tensor(data.targets), 4).float())
        ),
    )


@parametrize_method
def test_collate_argument_creates_batches_and_leaves_experience_unchanged(method):
    benchmark, is_mixed = make_benchmark(STAGES), []
    recorder = CallbackPlugin(before_forward=lambda strategy: is_mixed.append(bool((strategy.mb_y % 1).any())))
    model = make_model(method, adapters=True) if method == "esn" else None
    options = {"muc-lwf": {"one_stage": True}, "muc-mas": {"exemplars": 4}, "esn": {"adapter_steps": 2}}.get(method, {})
    strategy, eval_collate = make_strategy(method, model, plugins=[recorder], **options), Mock(wraps=default_collate)
    strategy.train(benchmark.train_stream, collate_fn=collate_mixup)
    strategy.eval(benchmark.test_stream[0], collate_fn=eval_collate)
    assert sum(is_mixed) > len(is_mixed) / 2 and len(eval_collate.call_args.args[0]) == 24
    assert benchmark.train_stream[0].dataset.collate_fn is default_collate


@pytest.mark.parametrize("name", ["sampler", "batch_size", "worker_init_fn", "prefetch_factor", "ffcv_args"])
def test_unsupported_loader_argument_raises_before_training(name):
    strategy, benchmark = make_strategy("muc-lwf"), make_benchmark(STAGES)
    for call in (strategy.train, strategy.eval):
        with pytest.raises(TypeError, match=f"loader argument {name} "):
            call(benchmark.train_stream, **{name: 2})
    assert not strategy.model.stages


def test_drop_last_applies_to_training_only_and_shuffle_to_both():
    train_sizes, eval_labels, benchmark = [], [], make_benchmark(STAGES)
    recorder = CallbackPlugin(
        before_forward=lambda s: train_sizes.append(len(s.mb_y)),
        before_eval_forward=lambda s: eval_labels.append(s.mb_y.tolist()),
    )
    strategy = make_strategy("esn", plugins=[recorder], eval_every=0, train_epochs=1)
    strategy.train(benchmark.train_stream[0], drop_last=True, shuffle=True)
    assert train_sizes == [16] and sorted(eval_labels[-1]) == [0] * 12 + [1] * 12 != eval_labels[-1]
    with pytest.raises(TypeError, match="drop_last"):
        strategy.eval(benchmark.test_stream, drop_last=True)


UNSUPPORTED_DATASETS = {
    "string field": lambda data: make_dataset(data.targets, data.images, data.targets, ["name"] * 24),
    "dict": lambda data: make_dataset(data.targets, image=data.images, label=data.targets),
    "PIL image": lambda data: make_dataset(data.targets, [make_image("ant")] * 24, data.targets),
    "multi-label": lambda data: make_dataset(data.targets, data.images, torch.ones(24, 4)),
    "label column": lambda data: make_dataset(data.targets, data.images, torch.tensor(data.targets)[:, None]),
    "fractional label": lambda data: make_dataset(data.targets, data.images, torch.full((24,), 0.5)),
}


@pytest.mark.parametrize("method", ["esn", "muc-lwf"])
@pytest.mark.parametrize("name", UNSUPPORTED_DATASETS)
def test_unsupported_sample_raises_with_expected_format(method, name):
    strategy, benchmark = make_strategy(method), make_stream_benchmark(UNSUPPORTED_DATASETS[name])
    for call in (strategy.train, strategy.eval):
        with pytest.raises((TypeError, ValueError), match=r"sequence of tensors \(images, labels"):
            call(benchmark.train_stream)
    assert not strategy.model.stages
