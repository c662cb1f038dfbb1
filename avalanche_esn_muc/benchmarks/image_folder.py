"""Class- and domain-incremental benchmarks from a directory of images."""

import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.scenarios.deprecated.classification_scenario import ClassificationScenario
from avalanche.benchmarks.utils import DataAttribute, TransformGroups
from avalanche.benchmarks.utils.classification_dataset import TaskAwareClassificationDataset
from avalanche.benchmarks.utils.flat_data import ConstantSequence

from avalanche_esn_muc.benchmarks.directory_layout import LayoutReader, check_class_spelling, format_names
from avalanche_esn_muc.benchmarks.splits import (
    ImagesByClass,
    TrainTestSplit,
    ensure_test_images,
    hold_out_by_content,
    list_sources,
    list_train_sources,
    remove_duplicates,
)
from avalanche_esn_muc.data.images import ImageSourceDataset
from avalanche_esn_muc.data.inspection import ImageInfos, inspect_images, list_extrema
from avalanche_esn_muc.data.intensity import (
    IntensityRange,
    Interval,
    check_extrema,
    infer_intensity_range,
    validate_interval,
)
from avalanche_esn_muc.data.preprocessing import SMALL_IMAGES, ImageTransform

type Transform = Callable[[Any], Any]

DEFAULT_PREPROCESSING = replace(SMALL_IMAGES, flip=False)


def SplitImageFolder(
    n_experiences: int | None = None,
    *,
    dataset_root: str | PathLike[str],
    seed: int = 0,
    shuffle: bool = False,
    domains: bool | None = None,
    known_classes: Sequence[str] = (),
    exact_class_names: bool = False,
    intensity_range: Interval | None = None,
    train_transform: Transform = DEFAULT_PREPROCESSING.train_transform,
    eval_transform: Transform = DEFAULT_PREPROCESSING.eval_transform,
) -> CLScenario:
    """Split a directory of images into experiences, after checking that every image can be decoded.

    Test images that have the same pixels as a training image are left out, with a warning.

    Examples:
        >>> benchmark = SplitImageFolder(
        ...     5, dataset_root="photos", train_transform=model.train_transform, eval_transform=model.eval_transform
        ... )

    Args:
        n_experiences: The number of groups that the classes are split into. If the division has a remainder, the
            first groups have one more class. Default: 1, or one per domain.
        dataset_root: A directory with the layout `<class>/...` or `{train,test or val}/<class>/...`, or with one such
            subdirectory per domain.
        seed: The seed of `shuffle`, and of the test split (about 20%, by content) of data without a test directory.
        shuffle: Whether to order the classes randomly instead of by name. Class ids are assigned in training order.
        domains: Whether the subdirectories of `dataset_root` are domains. Default: detected from the layout.
        known_classes: The `class_names` of a model that continues training. These classes keep their ids.
        exact_class_names: Whether to accept class names that differ only in case or spacing as separate classes.
        intensity_range: As in `Preprocessing`. Default: that of `eval_transform`, if it is a model's.
        train_transform: Applied to RGB PIL images in training. Default: that of `MUCModel()`, without mirroring.
        eval_transform: Applied to RGB PIL images in evaluation. Default: that of `MUCModel()`.

    Returns:
        A benchmark with `train_stream`, `test_stream`, `n_experiences`, `n_classes` and `class_names`. Test images
        that belong to no training experience (a test-only domain, known classes) form additional test experiences.

    Raises:
        ValueError: If the layout is invalid or ambiguous, an image is unreadable or does not fit the intensity range,
            or the data cannot give `n_experiences`.
    """
    reader = LayoutReader(has_domains=domains, known_classes=known_classes)
    splits = reader.read_domains(Path(dataset_root).expanduser())
    if not exact_class_names:
        check_class_spelling(splits, known_classes)
    infos = inspect_images(list_sources(splits))
    splits = [hold_out_by_content(split, seed, infos) if split.is_automatic else split for split in splits]
    splits = split_into_experiences(splits, n_experiences, seed if shuffle else None)
    splits, duplicate_count = remove_duplicates([ensure_test_images(split, seed, infos) for split in splits], infos)
    if duplicate_count:
        warnings.warn(f"left out {duplicate_count} test images that are duplicates of training images", stacklevel=2)
    if skipped_paths := reader.skipped_paths:
        warnings.warn(f"skipped {len(skipped_paths)} files: {format_names(map(str, skipped_paths), 3)}", stacklevel=2)
    selected_range = intensity_range or _get_intensity_range(eval_transform)
    if selected_range is None or selected_range == "unchecked":
        # The model is out of reach here, so a range that is inferred from the images could not be stored with it.
        hint = "pass intensity_range=(low, high) to the model's Preprocessing, or to SplitImageFolder"
        selected_range = select_intensity_range(splits, infos, "unchecked", hint)
    else:
        validate_interval(selected_range)
    return create_benchmark(splits, known_classes, train_transform, eval_transform, intensity_range=selected_range)


def select_intensity_range(
    splits: Sequence[TrainTestSplit], infos: ImageInfos, model_range: IntensityRange, error_hint: str
) -> IntensityRange:
    """Return `model_range`, or the range of the training images if that is None, after checking that `splits` fit it.

    Raises:
        ValueError: If the range would make images black or white. The message ends with `error_hint`.
    """
    if not (extrema := list_extrema(list_sources(splits), infos)):
        return model_range
    train_extrema = list_extrema(list_train_sources(splits), infos)
    selected_range = model_range or infer_intensity_range(train_extrema or extrema)
    try:
        if isinstance(selected_range, tuple):
            check_extrema(extrema, selected_range)
        else:
            for default_range in {each.default_range for each in extrema}:
                check_extrema([each for each in extrema if each.default_range == default_range], default_range)
    except ValueError as error:
        raise ValueError(f"{error}; {error_hint}") from None
    return selected_range


def split_into_experiences(
    domains: Sequence[TrainTestSplit], experience_count: int | None, class_order_seed: int | None = None
) -> list[TrainTestSplit]:
    """Make each of several domains an experience, or divide the classes of a single domain among experiences.

    Args:
        domains: The images of each domain.
        experience_count: The number of training experiences. None selects one per domain.
        class_order_seed: If given, shuffles the classes of a single domain, which are otherwise sorted by name.

    Returns:
        One split per experience. Splits without training images come last.
    """
    training_domains = [domain for domain in domains if domain.train]
    if not training_domains:
        raise ValueError("the data directory has test images, but no training images")
    if len(domains) == 1:
        return _split_classes(domains[0], 1 if experience_count is None else experience_count, class_order_seed)
    if experience_count not in (None, len(training_domains)):
        raise ValueError(
            f"{len(training_domains)} training domains cannot be split into {experience_count} experiences"
        )
    return training_domains + [domain for domain in domains if not domain.train]


def create_benchmark(
    splits: Sequence[TrainTestSplit],
    known_classes: Sequence[str],
    train_transform: Transform,
    eval_transform: Transform,
    return_task_id: bool = False,
    intensity_range: IntensityRange = None,
) -> CLScenario:
    """Create a benchmark from lists of images, without decoding any image.

    Each split is a test experience, and also a training experience if it has training images. If no such split has
    test images, as in CORe50, the test stream consists of the other splits only.

    Args:
        splits: The images of each experience.
        known_classes: Class names that take the first ids. Other classes follow in training order.
        train_transform: Applied to RGB PIL images in training.
        eval_transform: Applied to RGB PIL images in evaluation.
        return_task_id: Whether the task label of an experience is its index instead of 0.
        intensity_range: As in `Preprocessing`. Default: that of `eval_transform`, if it is a model's.
    """
    # The entries of removed classes in `known_classes` are equal, and each reserves an id.
    new_classes = dict.fromkeys(name for split in splits for name in split.train if name not in known_classes)
    class_names = [*known_classes, *new_classes]
    if unknown_classes := sorted({name for split in splits for name in split.test} - set(class_names)):
        raise ValueError(f"these test classes have no training images: {', '.join(unknown_classes)}")
    intensity_range = intensity_range or _get_intensity_range(eval_transform)
    class_ids = {name: class_id for class_id, name in enumerate(class_names)}

    def create_dataset(images_by_class: ImagesByClass, transform_group: str, task_label: int) -> Any:
        targets = [class_ids[name] for name, sources in images_by_class.items() for _ in sources]
        task_labels = DataAttribute(ConstantSequence(task_label, len(targets)), "targets_task_labels", True)
        sources = [source for class_sources in images_by_class.values() for source in class_sources]
        return TaskAwareClassificationDataset(
            [ImageSourceDataset(sources, targets, intensity_range)],
            data_attributes=[DataAttribute(targets, "targets"), task_labels],
            transform_groups=TransformGroups({"train": (train_transform, None), "eval": (eval_transform, None)}),
        ).with_transforms(transform_group)

    def define_stream(experiences: list[ImagesByClass], transform_group: str) -> tuple[list[Any], list[int]]:
        task_labels = [index if return_task_id else 0 for index in range(len(experiences))]
        pairs = zip(experiences, task_labels, strict=True)
        return [create_dataset(images, transform_group, task_label) for images, task_label in pairs], task_labels

    train_experiences = [split.train for split in splits if split.train]
    # Some of Avalanche's strategies require the scenario class of its classic benchmarks.
    benchmark = ClassificationScenario(
        stream_definitions={
            "train": define_stream(train_experiences, "train"),
            "test": define_stream([split.test for split in select_test_splits(splits)], "eval"),
        }
    )
    benchmark.class_names, benchmark.classes_order = class_names, list(range(len(class_names)))
    benchmark.n_classes, benchmark.n_classes_per_exp = len(class_names), [len(images) for images in train_experiences]
    return benchmark


def _split_classes(domain: TrainTestSplit, experience_count: int, class_order_seed: int | None) -> list[TrainTestSplit]:
    class_names = sorted(domain.train)
    if not 1 <= experience_count <= len(class_names):
        raise ValueError(f"{len(class_names)} classes cannot be split into {experience_count} experiences")
    if class_order_seed is not None:
        random.Random(class_order_seed).shuffle(class_names)
    splits = []
    for indices in np.array_split(range(len(class_names)), experience_count):
        group = [class_names[index] for index in indices]
        splits.append(
            replace(domain, train=_select_classes(domain.train, group), test=_select_classes(domain.test, group))
        )
    if test_only_images := _select_classes(domain.test, list(domain.test.keys() - domain.train.keys())):
        splits.append(replace(domain, train={}, test=test_only_images))
    return splits


def _select_classes(images_by_class: ImagesByClass, class_names: Sequence[str]) -> ImagesByClass:
    return {name: images_by_class[name] for name in sorted(class_names) if name in images_by_class}


def _get_intensity_range(transform: Transform) -> IntensityRange:
    return transform.preprocessing.intensity_range if isinstance(transform, ImageTransform) else None


def select_test_splits(splits: Sequence[TrainTestSplit]) -> list[TrainTestSplit]:
    """Return the split of each test experience of `create_benchmark`."""
    if not any(split.test for split in splits if split.train):
        splits = [split for split in splits if not split.train] or splits
    for split in splits:
        if not any(split.test.values()):
            raise ValueError(f"the experience with the classes {', '.join(split.train)} has no test images")
    return list(splits)
