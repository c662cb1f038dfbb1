"""Lists of training and test images, and the rules that keep the two apart."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import xxhash

from avalanche_esn_muc.data.images import ImageSource
from avalanche_esn_muc.data.inspection import ImageInfos

TEST_FRACTION = 0.2

type ImagesByClass = dict[str, list[ImageSource]]
"""Image sources by class name."""


@dataclass(frozen=True)
class TrainTestSplit:
    """Hold the training and test images of one domain or experience."""

    train: ImagesByClass
    test: ImagesByClass
    domain_name: str = ""
    """The name of the domain's directory, if the data directory has domains."""
    is_automatic: bool = False
    """Whether the domain has no test directory. Its images are all in `train` until test images are held out."""

    @property
    def labeled_sources(self) -> list[tuple[str, ImageSource]]:
        """The `(class_name, source)` pair of every image, training images first."""
        return [
            (class_name, source)
            for images_by_class in (self.train, self.test)
            for class_name, sources in images_by_class.items()
            for source in sources
        ]


def list_sources(splits: Iterable[TrainTestSplit]) -> list[ImageSource]:
    """Return the training and test images of all `splits`."""
    return [source for split in splits for _, source in split.labeled_sources]


def list_train_sources(splits: Iterable[TrainTestSplit]) -> list[ImageSource]:
    """Return the training images of all `splits`."""
    return [source for split in splits for sources in split.train.values() for source in sources]


def count_images(mappings: Iterable[ImagesByClass]) -> int:
    """Return the total number of images in `mappings`."""
    return sum(len(sources) for images_by_class in mappings for sources in images_by_class.values())


def merge_classes(mappings: Iterable[ImagesByClass]) -> ImagesByClass:
    """Concatenate the image lists that have the same class name."""
    merged: ImagesByClass = {}
    for images_by_class in mappings:
        for class_name, sources in images_by_class.items():
            merged.setdefault(class_name, []).extend(sources)
    return merged


def hold_out_by_position(split: TrainTestSplit, seed: int) -> TrainTestSplit:
    """Replace the test images by exactly `TEST_FRACTION` of each training class, sampled by list index.

    Adding a file changes the sample, so this is for fixed datasets only.
    """

    def select_test_sources(class_name: str, sources: list[ImageSource]) -> list[ImageSource]:
        test_count = min(len(sources) - 1, max(1, round(TEST_FRACTION * len(sources))))
        return random.Random(f"{seed}/{class_name}").sample(sources, test_count)

    return _hold_out(split, select_test_sources)


def hold_out_by_content(split: TrainTestSplit, seed: int, infos: ImageInfos) -> TrainTestSplit:
    """Replace the test images by the training images whose hash is in the lowest `TEST_FRACTION` of its range.

    An image's side depends only on its pixels and `seed`, except that each class keeps one training image.
    """

    def select_test_sources(_: str, sources: list[ImageSource]) -> list[ImageSource]:
        ranks = [_compute_rank(source, seed, infos) for source in sources]
        limit = min(TEST_FRACTION, max(ranks))
        return [source for source, rank in zip(sources, ranks, strict=True) if rank < limit]

    return _hold_out(split, select_test_sources)


def ensure_test_images(split: TrainTestSplit, seed: int, infos: ImageInfos) -> TrainTestSplit:
    """If `hold_out_by_content` gave an experience no test image, hold out the lowest-ranked image of each class."""

    def select_test_sources(_: str, sources: list[ImageSource]) -> list[ImageSource]:
        ranks = [_compute_rank(source, seed, infos) for source in sources]
        return [source for source, rank in zip(sources, ranks, strict=True) if rank == min(ranks) < max(ranks)]

    return _hold_out(split, select_test_sources) if split.is_automatic and not split.test else split


def remove_duplicates(splits: Sequence[TrainTestSplit], infos: ImageInfos) -> tuple[list[TrainTestSplit], int]:
    """Remove the test images that have the same pixels as a training image of any split.

    Returns:
        The splits that still have images, and the number of removed images.

    Raises:
        ValueError: If that leaves a training experience without test images.
    """
    train_digests = {infos[source].digest for source in list_train_sources(splits)}
    results = []
    for split in splits:
        test = {
            class_name: distinct_sources
            for class_name, sources in split.test.items()
            if (distinct_sources := [source for source in sources if infos[source].digest not in train_digests])
        }
        if split.train and split.test and not test:
            raise ValueError(
                f"all {count_images([split.test])} test images of the classes {', '.join(split.test)} are duplicates "
                "of training images; provide other test images, or remove the test directory to split automatically"
            )
        if split.train or test:
            results.append(replace(split, test=test))
    return results, count_images(split.test for split in splits) - count_images(split.test for split in results)


def _compute_rank(source: ImageSource, seed: int, infos: ImageInfos) -> float:
    """Map the content of an image to a uniformly distributed number in [0, 1]."""
    return xxhash.xxh3_64_intdigest(f"{seed}/{infos[source].digest}".encode()) / 2**64


def _hold_out(
    split: TrainTestSplit, select_test_sources: Callable[[str, list[ImageSource]], list[ImageSource]]
) -> TrainTestSplit:
    train, test = {}, {}
    for class_name, sources in split.train.items():
        test_sources = set(select_test_sources(class_name, sources))
        train[class_name] = [source for source in sources if source not in test_sources]
        if test_sources:
            test[class_name] = [source for source in sources if source in test_sources]
    return replace(split, train=train, test=test, is_automatic=True)
