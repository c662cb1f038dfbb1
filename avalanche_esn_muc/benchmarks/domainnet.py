"""Split DomainNet, in which each stage has new classes from one domain of DomainNet (Peng et al. 2019)."""

import random
from collections import Counter
from os import PathLike
from pathlib import Path

import numpy as np
from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.datasets import default_dataset_location

from avalanche_esn_muc.benchmarks.downloads import download_if_missing
from avalanche_esn_muc.benchmarks.image_folder import Transform, create_benchmark
from avalanche_esn_muc.benchmarks.splits import ImagesByClass, TrainTestSplit
from avalanche_esn_muc.benchmarks.standard import read_lines
from avalanche_esn_muc.data.preprocessing import VIT_IMAGES

DOMAINNET_URL = "http://csr.bu.edu/ftp/visda/2019/multi-source"
DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
CLEANED_DOMAINS = ("clipart", "painting")
"""The domains whose cleaned version is published under `groundtruth/`."""
AUTHORS_LISTS_URL = (
    "https://raw.githubusercontent.com/iamwangyabin/ESN/d163bc64541803241a9b2ea76a5d6c985e9fc9a5"
    "/utils/datautils/domainnet"
)
AUTHORS_LISTS_MD5 = {"train": "a4f5834521b269735a5a774bdc7ae093", "test": "8fa59ef4520c0be901d3dcca2fb847e2"}
CLASS_COUNT = 200
STAGE_COUNT = 10

type Listing = dict[tuple[str, str], list[str]]
"""Relative image paths by `(domain, class_name)`, in label order."""


def SplitDomainNet(
    n_experiences: int = STAGE_COUNT,
    *,
    seed: int | None = None,
    dataset_root: str | PathLike[str] | None = None,
    return_task_id: bool = False,
    train_transform: Transform = VIT_IMAGES.train_transform,
    eval_transform: Transform = VIT_IMAGES.eval_transform,
) -> CLScenario:
    """Create the ESN paper's cross-domain benchmark. Class ids are assigned in training order.

    Args:
        n_experiences: The number of experiences. Any value other than the authors' 10 requires `seed`.
        seed: None selects the authors' exact split. An integer samples a split by the paper's rule: the 200 classes
            with the most images are shuffled into stages, and each stage uses a random domain with all its classes.
        dataset_root: The directory with `<domain>/<class>/<image>` and the image lists. Missing files are
            downloaded. Default: a subdirectory of Avalanche's data directory.
        return_task_id: Whether the task label of an experience is its index instead of 0.
        train_transform: Applied to RGB PIL images in training. Default: that of `ESNModel()`.
        eval_transform: Applied to RGB PIL images in evaluation. Default: that of `ESNModel()`.

    Returns:
        A benchmark with the attributes that `SplitImageFolder` lists.
    """
    if seed is None and n_experiences != STAGE_COUNT:
        raise ValueError(f"{n_experiences=} requires a seed, because the authors' split has {STAGE_COUNT} experiences")
    root = Path(dataset_root or default_dataset_location("split-domainnet")).expanduser()
    splits = read_split_domainnet(root) if seed is None else _sample_splits(root, n_experiences, seed)
    return create_benchmark(splits, (), train_transform, eval_transform, return_task_id)


def read_split_domainnet(root: Path) -> list[TrainTestSplit]:
    """List the images of each stage of the authors' split, downloading missing files to `root`."""
    train, test = (
        _read_listing(download_if_missing(root / f"split_domainnet/{name}.txt", f"{AUTHORS_LISTS_URL}/{name}.txt", md5))
        for name, md5 in AUTHORS_LISTS_MD5.items()
    )
    keys, classes_per_stage = list(train), CLASS_COUNT // STAGE_COUNT
    return [
        _create_split(root, keys[start : start + classes_per_stage], train, test)
        for start in range(0, len(keys), classes_per_stage)
    ]


def _sample_splits(root: Path, stage_count: int, seed: int) -> list[TrainTestSplit]:
    train: Listing = {}
    test: Listing = {}
    for domain in DOMAINS:
        for split_name, listing in (("train", train), ("test", test)):
            # The lists under txt/ also name images that the cleaned archives lack.
            filename = f"{domain}_{split_name}.txt"
            listing |= _read_listing(download_if_missing(root / filename, f"{DOMAINNET_URL}/domainnet/txt/{filename}"))
    image_counts: Counter[str] = Counter()
    for (_, class_name), paths in (*train.items(), *test.items()):
        image_counts[class_name] += len(paths)
    class_names = sorted(image_counts, key=lambda name: (-image_counts[name], name))[:CLASS_COUNT]
    if not 1 <= stage_count <= len(class_names):
        raise ValueError(f"{len(class_names)} classes cannot be split into {stage_count} experiences")
    rng, splits = random.Random(seed), []
    rng.shuffle(class_names)
    for stage_classes in np.array_split(class_names, stage_count):
        keys_by_domain = [[(domain, name) for name in stage_classes.tolist()] for domain in DOMAINS]
        candidates = [keys for keys in keys_by_domain if all(key in train and key in test for key in keys)]
        if not candidates:
            raise ValueError(
                f"no domain has all of the classes {', '.join(stage_classes)}; use a seed other than {seed}"
            )
        splits.append(_create_split(root, rng.choice(candidates), train, test))
    return splits


def _get_base_url(domain: str) -> str:
    return f"{DOMAINNET_URL}/groundtruth" if domain in CLEANED_DOMAINS else DOMAINNET_URL


def _read_listing(list_path: Path) -> Listing:
    """Parse a file with lines of the form `<domain>/<class>/<image> <label>`."""
    listing: Listing = {}
    try:
        entries = (line.rsplit(maxsplit=1) for line in read_lines(list_path))
        for image_path, _ in sorted(entries, key=lambda entry: int(entry[1])):
            domain, class_name, _ = image_path.split("/")
            listing.setdefault((domain, class_name), []).append(image_path)
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"{list_path} must have lines of the form `domain/class/image label`; delete it to download it again"
        ) from error
    return listing


def _create_split(root: Path, keys: list[tuple[str, str]], train: Listing, test: Listing) -> TrainTestSplit:
    for domain in {domain for domain, _ in keys}:
        download_if_missing(root / domain, f"{_get_base_url(domain)}/{domain}.zip")

    def select_images(listing: Listing) -> ImagesByClass:
        return {key[1]: [root / path for path in listing[key]] for key in keys if key in listing}

    return TrainTestSplit(select_images(train), select_images(test))
