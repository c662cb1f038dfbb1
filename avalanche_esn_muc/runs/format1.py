"""The rules of run format 1, with which a run that version 0.1.0 started reads the same images and resumes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from avalanche_esn_muc.benchmarks.directory_layout import LayoutReader
from avalanche_esn_muc.benchmarks.splits import TrainTestSplit
from avalanche_esn_muc.data.images import DatasetItemRef, ImageSource, find_images, get_normalized_name, list_directory
from avalanche_esn_muc.utils.hashing import hash_tensors

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
IMPLICIT_SETTINGS = {"flip": True, "intensity_range": "unchecked", "image_size": None}
"""The values that format 1 implies for settings that it does not store."""
UNUSED_SETTINGS = ("paper_protocol", "exact_class_names", "split_seed")


class Format1LayoutReader(LayoutReader):
    """Detect the layout without rejecting ambiguous ones."""

    def detect_domains(self, root: Path) -> bool:
        subdirectories = list_directory(root)[0]
        if not subdirectories or any(self.find_split_directories(root)):
            return False
        if all(any(self.find_split_directories(directory)) for directory in subdirectories):
            return True
        return len(subdirectories) > 1 and len(set.intersection(*map(self._get_class_names, subdirectories))) > 1

    def find_split_directories(self, directory: Path) -> tuple[Path | None, Path | None]:
        subdirectories = {path.name.lower(): path for path in list_directory(directory)[0]}
        train_directory, test_directory = (
            next((subdirectories[name] for name in names if name in subdirectories), None)
            for names in (TRAIN_NAMES, TEST_NAMES)
        )
        if (train_directory and test_directory) or set(subdirectories) <= {*TRAIN_NAMES, *TEST_NAMES}:
            return train_directory, test_directory
        return None, None

    def check_unused_directory(self, directory: Path, split_directory: Path) -> None:
        self.skipped_paths += find_images(directory)

    def _get_class_names(self, domain_directory: Path) -> set[str]:
        train_directory, test_directory = self.find_split_directories(domain_directory)
        subdirectories, image_paths = list_directory(train_directory or test_directory or domain_directory)
        return set() if image_paths else set(map(get_normalized_name, subdirectories))


def convert_settings(
    settings: dict[str, Any], splits: Sequence[TrainTestSplit], ood_sources: Sequence[ImageSource]
) -> dict[str, Any]:
    """Convert the result of `serialize_config` to format 1.

    A setting that conflicts with `IMPLICIT_SETTINGS` is kept, so that it is reported as a difference.
    """
    converted = {
        key: value
        for key, value in settings.items()
        if key not in UNUSED_SETTINGS and (key, value) not in IMPLICIT_SETTINGS.items()
    }
    labeled_sources = (pair for split in splits for pair in split.labeled_sources)
    converted["data"] = settings["data"] | {"fingerprint": _hash_names_and_sizes(labeled_sources)}
    if settings["ood"]:
        converted["ood"] = settings["ood"] | {"fingerprint": _hash_names_and_sizes(("", each) for each in ood_sources)}
    return converted


def _hash_names_and_sizes(labeled_sources: Iterable[tuple[str, ImageSource]]) -> str:
    listing = [
        (class_name, source.item_index)
        if isinstance(source, DatasetItemRef)
        else (class_name, get_normalized_name(source), source.stat().st_size)
        for class_name, source in labeled_sources
    ]
    return hash_tensors(context=ascii(listing))
