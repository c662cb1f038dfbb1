"""Every kind of benchmark generator of `avalanche.benchmarks`."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from avalanche import benchmarks
from avalanche.benchmarks.scenarios import online
from avalanche.benchmarks.scenarios.deprecated.generic_benchmark_creation import (
    LazyStreamDefinition,
    create_lazy_generic_benchmark,
)
from avalanche.benchmarks.utils import _make_taskaware_classification_dataset, as_classification_dataset

from avalanche_esn_muc import Preprocessing
from tests.compatibility.rows import Row, make_stock_strategy
from tests.support import (
    BENCHMARKS,
    Patterns,
    load_images_and_labels,
    make_class_incremental_benchmark,
    make_image,
    make_nc_benchmark,
)

STAGES = [[0, 1], [2, 3]]
TRANSFORMS = dict.fromkeys(["train_transform", "eval_transform"], Preprocessing(size=(8, 8)).eval_transform)


def make_row(name, create_benchmark, **options):
    def check(method):
        with TemporaryDirectory() as directory:
            benchmark, strategy = create_benchmark(Path(directory)), make_stock_strategy(method, **options)
            expected_ids = []
            for experience in benchmark.train_stream:
                strategy.train(experience)
                expected_ids.append(load_images_and_labels(experience)[1].unique().tolist())
                accuracies = strategy.eval(benchmark.test_stream)["Accuracy_Matrix/eval_phase/test_stream"][-1]
            assert [head.class_ids for head in strategy.model.stages] == expected_ids
            for index, experience in enumerate(benchmark.test_stream):
                images, labels = load_images_and_labels(experience)
                model = strategy.model.eval()
                stage_mask = (torch.arange(len(model.heads)) == index).expand(len(images), -1) if options else None
                predicted_ids = model.forward_head(model.forward_features(images), stage_mask).scores.argmax(dim=1)
                assert accuracies[index] == pytest.approx((predicted_ids == labels).double().mean())

    return Row(name, "one head per experience; the accuracy equals a direct calculation", check)


def make_online_row(split_stream, *arguments):
    def reject(method, strategies):
        strategies.append(make_stock_strategy(method))
        strategies[0].train(split_stream(make_nc_benchmark().train_stream, *arguments))

    return Row(split_stream.__name__, methods=(), reject=reject)


def write_files(directory):
    """Write three images per class, and return the paths and labels of each stage."""
    stages = [[(directory / f"{label}-{index}.png", label) for label in ids for index in range(3)] for ids in STAGES]
    for index, (path, label) in enumerate(stages[0] + stages[1]):
        make_image(str(label), index).save(path)
    return stages


def create_from_paths(directory):
    stages = write_files(directory)
    return benchmarks.paths_benchmark(stages, stages, task_labels=[0, 0], **TRANSFORMS)


def create_from_file_lists(directory):
    list_paths = [directory / "first.txt", directory / "second.txt"]
    for list_path, files in zip(list_paths, write_files(directory), strict=True):
        list_path.write_text("".join(f"{path.name} {label}\n" for path, label in files))
    return benchmarks.filelist_benchmark(directory, list_paths, list_paths, task_labels=[0, 0], **TRANSFORMS)


def create_from_tensors(_):
    tensors = [(data.images, data.targets) for data in map(Patterns, STAGES)]
    return benchmarks.tensors_benchmark(tensors, tensors, task_labels=[0, 0])


def create_lazily(_):
    def define_stream():
        datasets = (_make_taskaware_classification_dataset(Patterns(ids), task_labels=0) for ids in STAGES)
        return LazyStreamDefinition(datasets, 2, [0, 0])

    return create_lazy_generic_benchmark(define_stream(), define_stream())


def create_new_instances(_):
    return benchmarks.new_instances_benchmark(*[as_classification_dataset(Patterns(range(3)))] * 2, 2, seed=0)


BENCHMARK_ROWS = [
    make_row("nc_benchmark", lambda _: make_nc_benchmark(fixed_class_order=[3, 0, 2, 1])),
    make_row("nc_benchmark (task labels)", lambda _: make_nc_benchmark(task_labels=True)),
    make_row(
        "nc_benchmark (class ids from zero, with use_task_labels)",
        lambda _: make_nc_benchmark(task_labels=True, class_ids_from_zero_in_each_exp=True),
        use_task_labels=True,
    ),
    make_row("ni_benchmark", lambda _: BENCHMARKS["new instances"]()),
    make_row("class_incremental_benchmark", lambda _: make_class_incremental_benchmark()),
    make_row("new_instances_benchmark", create_new_instances),
    make_row(
        "task_incremental_benchmark",
        lambda _: benchmarks.task_incremental_benchmark(make_class_incremental_benchmark()),
    ),
    make_row("benchmark_from_datasets", lambda _: BENCHMARKS["unequal and scattered"]()),
    make_row("dataset_benchmark", lambda _: benchmarks.dataset_benchmark(*[list(map(Patterns, STAGES))] * 2)),
    make_row("tensors_benchmark", create_from_tensors),
    make_row("paths_benchmark", create_from_paths),
    make_row("filelist_benchmark", create_from_file_lists),
    make_row("create_lazy_generic_benchmark", create_lazily),
    make_row(
        "data_incremental_benchmark", lambda _: benchmarks.data_incremental_benchmark(make_nc_benchmark(4, 1), 24)
    ),
    make_row(
        "benchmark_with_validation_stream",
        lambda _: benchmarks.benchmark_with_validation_stream(make_nc_benchmark(), 0.25, shuffle=True, seed=0),
    ),
    make_online_row(online.split_online_stream, 8),
    make_online_row(online.split_continuous_linear_decay_stream, 8, 2, 0.5, True),
]
