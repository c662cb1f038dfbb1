"""Readers for the datasets that Avalanche also provides. They use its download addresses and directory layout."""

from pathlib import Path
from typing import Any

from avalanche.benchmarks.datasets import TinyImagenet
from avalanche.benchmarks.datasets.core50 import core50_data
from torchvision.datasets import CIFAR100

from avalanche_esn_muc.benchmarks.directory_layout import read_classes
from avalanche_esn_muc.benchmarks.downloads import download_if_missing, load_torchvision_dataset
from avalanche_esn_muc.benchmarks.splits import ImagesByClass, TrainTestSplit, merge_classes
from avalanche_esn_muc.data.images import DatasetItemRef, find_images, list_directory

CORE50_TEST_SESSIONS = ("s3", "s7", "s10")


def group_items_by_class(dataset: Any, labels: Any, class_names: list[str]) -> ImagesByClass:
    """Group the items of an in-memory dataset by class, in label order, omitting empty classes."""
    images_by_class: ImagesByClass = {name: [] for name in class_names}
    for index, label in enumerate(labels):
        images_by_class[class_names[int(label)]].append(DatasetItemRef(dataset, index))
    return {name: sources for name, sources in images_by_class.items() if sources}


def read_torchvision_split(dataset_class: Any, directory: Path, class_name_prefix: str = "") -> TrainTestSplit:
    """List the images of a torchvision dataset that has `train`, `targets` and `classes`."""

    def read_images(train: bool) -> ImagesByClass:
        dataset = load_torchvision_dataset(dataset_class, directory, train=train)
        return group_items_by_class(dataset, dataset.targets, [class_name_prefix + name for name in dataset.classes])

    return TrainTestSplit(read_images(train=True), read_images(train=False))


def read_cifar100(root: Path) -> list[TrainTestSplit]:
    """List the images of CIFAR-100 as a single domain."""
    directory = root if root.name == CIFAR100.base_folder else root / CIFAR100.base_folder
    return [read_torchvision_split(CIFAR100, directory)]


def read_tiny_imagenet(root: Path) -> list[TrainTestSplit]:
    """List the images of Tiny ImageNet as a single domain. Its validation set replaces the unlabeled test set."""
    if not (root / "wnids.txt").is_file():
        root = download_if_missing(root / "tiny-imagenet-200", TinyImagenet.filename[1], TinyImagenet.md5)
    test_images: ImagesByClass = {}
    for filename, class_name, *_ in sorted(map(str.split, read_lines(root / "val/val_annotations.txt"))):
        test_images.setdefault(class_name, []).append(root / "val/images" / filename)
    return [TrainTestSplit(read_classes(root / "train"), test_images)]


def read_core50(root: Path) -> list[TrainTestSplit]:
    """List the images of CORe50's object-level new-instances scenario: each training session, then one test set."""
    if not (root / "s1").is_dir():
        _, url, md5 = core50_data.data[0]
        root = download_if_missing(root / "core50_128x128", url, md5)
    sessions: dict[str, ImagesByClass] = {
        session.name: {path.name: [*find_images(path)] for path in _list_numbered_directories(session)}
        for session in _list_numbered_directories(root)
    }
    if missing_sessions := [name for name in CORE50_TEST_SESSIONS if name not in sessions]:
        raise ValueError(f"{root} is missing CORe50's test sessions {', '.join(missing_sessions)}")
    test_images = merge_classes(sessions.pop(name) for name in CORE50_TEST_SESSIONS)
    return [*(TrainTestSplit(images, {}) for images in sessions.values()), TrainTestSplit({}, test_images)]


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a UTF-8 text file, stripped of whitespace."""
    return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _list_numbered_directories(directory: Path) -> list[Path]:
    """Return the subdirectories in numeric order, in which s2 precedes s10."""
    return sorted(list_directory(directory)[0], key=lambda path: (len(path.name), path.name))
