"""The papers' datasets, selected by name or detected in a directory."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from avalanche.benchmarks.datasets import default_dataset_location
from torchvision.datasets import GTSRB

from avalanche_esn_muc.benchmarks.directory_layout import LayoutReader
from avalanche_esn_muc.benchmarks.domainnet import read_split_domainnet
from avalanche_esn_muc.benchmarks.downloads import load_torchvision_dataset
from avalanche_esn_muc.benchmarks.five_datasets import load_svhn, read_five_datasets
from avalanche_esn_muc.benchmarks.splits import TrainTestSplit
from avalanche_esn_muc.benchmarks.standard import read_cifar100, read_core50, read_tiny_imagenet
from avalanche_esn_muc.data.images import DatasetItemRef, ImageSource, find_images, get_normalized_name


class DatasetSpec(NamedTuple):
    """Describe how to locate and read a named dataset."""

    read_domains: Callable[[Path], list[TrainTestSplit]]
    """Lists the images of each domain under a root directory, downloading missing files."""
    directory_name: str
    """The default root directory, relative to Avalanche's data directory."""
    marker_patterns: tuple[str, ...]
    """Glob patterns, relative to a directory or its parent. A match inside the directory identifies the dataset."""


DATASETS = {
    "cifar100": DatasetSpec(read_cifar100, "cifar100", ("cifar-100-python/meta",)),
    "tiny-imagenet": DatasetSpec(read_tiny_imagenet, "tinyimagenet", ("wnids.txt", "tiny-imagenet-200/wnids.txt")),
    "core50": DatasetSpec(read_core50, "core50", ("s1/o1/C_01_01_*", "core50_128x128/s1")),
    "five-datasets": DatasetSpec(read_five_datasets, "five-datasets", ("notMNIST_small*",)),
    "split-domainnet": DatasetSpec(
        read_split_domainnet, "split-domainnet", ("split_domainnet/*.txt", "real_train.txt")
    ),
}


def detect_dataset(data: Path) -> str | None:
    """Return the key in `DATASETS` of the dataset that `data` names or contains, or None."""
    if not data.is_dir():
        return str(data) if str(data) in DATASETS else None
    directory = data.resolve()
    roots = directory, directory.parent
    for name, spec in DATASETS.items():
        matches = (path for pattern in spec.marker_patterns for root in roots for path in root.glob(pattern))
        if any(path.is_relative_to(directory) and path != directory for path in matches):
            return name
    return None


def get_dataset_name(data: Path) -> str:
    """Return the name of the dataset that `data` names or contains, or else the name of the directory."""
    return detect_dataset(data) or get_normalized_name(data.resolve())


def read_dataset(data: Path, reader: LayoutReader | None = None) -> list[TrainTestSplit]:
    """List the images of each domain of a named dataset, or pass any other directory to `reader`."""
    if name := detect_dataset(data):
        spec = DATASETS[name]
        return spec.read_domains(data.resolve() if data.is_dir() else default_dataset_location(spec.directory_name))
    return (reader or LayoutReader()).read_domains(data)


def list_ood_sources(ood: Path) -> list[ImageSource]:
    """List out-of-distribution images.

    Args:
        ood: "svhn", "gtsrb" or a directory with SVHN's `train_32x32.mat`, which select that dataset's training images;
            or any other directory, which is searched recursively.
    """
    is_name = not ood.is_dir()
    root = default_dataset_location(str(ood)) if is_name else ood
    if (root / "train_32x32.mat").is_file() or (is_name and str(ood) == "svhn"):
        dataset = load_svhn(root, "train")
        return [DatasetItemRef(dataset, index) for index in range(len(dataset))]
    if is_name:
        load_torchvision_dataset(GTSRB, root / "gtsrb")
        root /= "gtsrb/GTSRB/Training"
    if not (image_paths := find_images(root)):
        raise ValueError(f"the OOD directory {ood} contains no images")
    return [*image_paths]
