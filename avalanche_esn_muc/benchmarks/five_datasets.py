"""5-Datasets (Ebrahimi et al. 2020), in the ESN paper's order."""

from os import PathLike
from pathlib import Path
from typing import Any

from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.datasets import default_dataset_location
from torchvision.datasets import CIFAR10, MNIST, SVHN, FashionMNIST

from avalanche_esn_muc.benchmarks.downloads import download_if_missing, load_torchvision_dataset
from avalanche_esn_muc.benchmarks.image_folder import Transform, create_benchmark
from avalanche_esn_muc.benchmarks.splits import ImagesByClass, TrainTestSplit
from avalanche_esn_muc.benchmarks.standard import group_items_by_class, read_torchvision_split
from avalanche_esn_muc.data.images import find_images, list_directory
from avalanche_esn_muc.data.inspection import inspect_readable_images
from avalanche_esn_muc.data.preprocessing import VIT_IMAGES

NOT_MNIST_URL = "http://yaroslavvb.com/upload/notMNIST"


def FiveDatasets(
    *,
    dataset_root: str | PathLike[str] | None = None,
    return_task_id: bool = False,
    train_transform: Transform = VIT_IMAGES.train_transform,
    eval_transform: Transform = VIT_IMAGES.eval_transform,
) -> CLScenario:
    """Create a benchmark of CIFAR-10, MNIST, notMNIST, Fashion-MNIST and SVHN, with class ids 0 to 49 in that order.

    Args:
        dataset_root: The directory with the five datasets. Missing ones are downloaded. Default: a subdirectory of
            Avalanche's data directory.
        return_task_id: Whether the task label of an experience is its index instead of 0.
        train_transform: Applied to RGB PIL images in training. Default: that of `ESNModel()`.
        eval_transform: Applied to RGB PIL images in evaluation. Default: that of `ESNModel()`.

    Returns:
        A benchmark with one experience per dataset and the attributes that `SplitImageFolder` lists.
    """
    root = Path(dataset_root or default_dataset_location("five-datasets")).expanduser()
    return create_benchmark(read_five_datasets(root), (), train_transform, eval_transform, return_task_id)


def read_five_datasets(root: Path) -> list[TrainTestSplit]:
    """List the images of each of the five datasets, downloading missing ones to `root`."""
    return [
        read_torchvision_split(CIFAR10, root / CIFAR10.base_folder, "cifar10/"),
        read_torchvision_split(MNIST, root / "MNIST", "mnist/"),
        TrainTestSplit(_read_not_mnist(root, "large"), _read_not_mnist(root, "small")),
        read_torchvision_split(FashionMNIST, root / "FashionMNIST", "fashion-mnist/"),
        TrainTestSplit(_read_svhn(root, "train"), _read_svhn(root, "test")),
    ]


def load_svhn(root: Path, split_name: str) -> Any:
    """Load the "train" or "test" split of SVHN as a torchvision dataset, downloading it to `root` if it is missing."""
    return load_torchvision_dataset(SVHN, root / f"{split_name}_32x32.mat", split=split_name)


def _read_svhn(root: Path, split_name: str) -> ImagesByClass:
    dataset = load_svhn(root, split_name)
    return group_items_by_class(dataset, dataset.labels, [f"svhn/{digit}" for digit in range(10)])


def _read_not_mnist(root: Path, subset_name: str) -> ImagesByClass:
    directory = download_if_missing(root / f"notMNIST_{subset_name}", f"{NOT_MNIST_URL}/notMNIST_{subset_name}.tar.gz")
    # The official archives contain a few empty and corrupt files, which the ESN authors skip too.
    return {
        f"notmnist/{class_directory.name}": list(inspect_readable_images(find_images(class_directory), errors=[]))
        for class_directory in list_directory(directory)[0]
    }
