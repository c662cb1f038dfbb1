"""Detection of the domain, split and class of each image file in a data directory."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from unicodedata import normalize

from avalanche_esn_muc.benchmarks.splits import ImagesByClass, TrainTestSplit
from avalanche_esn_muc.data.images import find_images, get_normalized_name, list_directory
from avalanche_esn_muc.utils.files import check_directory

TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "holdout", "dev")
"""In order of preference."""
SPLIT_NAME_PATTERN = re.compile(
    rf"(?P<prefix>.+[-_ .])?(?P<word>{'|'.join(TRAIN_WORDS + TEST_WORDS)})"
    r"(?P<suffix>[-_ .]?(set|data|dataset|split|images|imgs|\d+))?"
)
DOMAIN_NAME_PATTERN = re.compile(
    r"(domain|session|stage|task|month|year|photo|sketch|cartoon|clipart|(art.)?painting|art|drawing|infograph"
    r"|quickdraw|real|synthetic|day|night)(e?s)?([-_ ]?\d+|[-_ ][a-z])?|(19|20)\d\d([-_]\d\d){0,2}"
)
"""Directory names that identify a domain in a layout that could otherwise be read in two ways."""


@dataclass(kw_only=True)
class LayoutReader:
    """List the images of a data directory by domain, split and class."""

    has_domains: bool | None = None
    """Whether the top-level directories are domains. Default: detected, with an error if the layout is ambiguous."""
    known_classes: Collection[str] = ()
    """The classes of a model that continues training, which help to detect the layout."""
    ood_directory: Path | None = None
    """A directory that may be next to the split directories."""
    skipped_paths: list[Path] = field(default_factory=list)
    """Receives the files that belong to no split, or that do not have the name of an image file."""

    def read_domains(self, root: Path) -> list[TrainTestSplit]:
        """List the images of each domain under `root`, in sorted order, without holding out any test image."""
        check_directory(root, "data")
        if self.detect_domains(root) if self.has_domains is None else self.has_domains:
            directories = _list_subdirectories(root, self.skipped_paths)
            return [self._read_domain(directory, get_normalized_name(directory)) for directory in directories]
        return [self._read_domain(root, "")]

    def detect_domains(self, root: Path) -> bool:
        """Return whether the subdirectories of `root` are domains, or raise a `ValueError` if they may be either."""
        directories = list_directory(root)[0]
        if not directories or any(self.find_split_directories(root)):
            return False
        splits = [self.find_split_directories(directory) for directory in directories]
        if all(map(any, splits)):
            return True
        listings = [
            list_directory(train or test or path) for path, (train, test) in zip(directories, splits, strict=True)
        ]
        outer_names = set(map(get_normalized_name, directories))
        inner_names = [set(map(get_normalized_name, subdirectories)) for subdirectories, _ in listings]
        name_counts = Counter(name for names in inner_names for name in names)
        shared_names = {name for name, count in name_counts.items() if count > 1}
        has_splits = any(map(any, splits))
        has_domain_names = all(map(_is_domain_name, outer_names)) and not any(map(_is_domain_name, name_counts))
        is_nested = all(len(names) > 1 for names in inner_names)
        may_be_domains = len(shared_names) > 1 or (is_nested and (has_domain_names or len(directories) == 1))
        # One image next to the subdirectories may be a stray file, whereas several in each directory indicate classes.
        if not has_splits and (not may_be_domains or all(len(image_paths) > 1 for _, image_paths in listings)):
            return False
        is_outer_known, is_inner_known = (
            not set(self.known_classes).isdisjoint(names) for names in (outer_names, name_counts)
        )
        if is_outer_known != is_inner_known:
            return is_inner_known
        if len(shared_names) > 1 and (has_splits or has_domain_names):
            return True
        raise ValueError(
            f"the layout of {root} is ambiguous: pass --no-domains (domains=False) if the classes are "
            f"{format_names(sorted(outer_names))}, or --domains (domains=True) if those are domains with the classes "
            f"{format_names(sorted(name_counts))}"
        )

    def find_split_directories(self, directory: Path) -> tuple[Path | None, Path | None]:
        """Return the training and test subdirectories of `directory`, with None for a missing one."""
        subdirectories = list_directory(directory)[0]
        words = {path: word for path in subdirectories if (word := _get_split_word(path))}
        train_directories = [path for path in words if words[path] in TRAIN_WORDS]
        test_directories = [path for path in words if words[path] in TEST_WORDS]
        is_split = (train_directories and test_directories) or len(words) == len(subdirectories)
        # A single match next to other subdirectories is a class, such as "train" next to "bus", unless it has classes.
        if not is_split and (self.has_domains is False or not any(map(_has_mostly_subdirectories, words))):
            return None, None
        test_directory = min(test_directories, key=lambda path: TEST_WORDS.index(words[path]), default=None)
        return min(train_directories, key=lambda path: len(path.name), default=None), test_directory

    def check_unused_directory(self, directory: Path, split_directory: Path) -> None:
        """Raise a `ValueError` if `directory`, which is next to `split_directory`, may have training images."""
        image_paths = find_images(directory)
        if image_paths and _get_split_word(directory) not in TEST_WORDS:
            raise ValueError(
                f"{directory} is next to the split directory {split_directory.name}, so its {len(image_paths)} images "
                "belong to no split; move it into a split directory or out of the data directory, or pass "
                f"--no-domains (domains=False) if {split_directory.name} is a class"
            )
        self.skipped_paths += image_paths

    def _read_domain(self, directory: Path, domain_name: str) -> TrainTestSplit:
        split_directories = self.find_split_directories(directory)
        if not (split_directory := split_directories[0] or split_directories[1]):
            return TrainTestSplit(read_classes(directory, self.skipped_paths), {}, domain_name, is_automatic=True)
        subdirectories, image_paths = list_directory(directory, self.skipped_paths)
        self.skipped_paths += image_paths
        for path in subdirectories:
            if path not in split_directories and not (self.ood_directory and _contains(path, self.ood_directory)):
                self.check_unused_directory(path, split_directory)
        train, test = (read_classes(path, self.skipped_paths) if path else {} for path in split_directories)
        return TrainTestSplit(train, test, domain_name, is_automatic=not test)


def read_classes(directory: Path, skipped_paths: list[Path] | None = None) -> ImagesByClass:
    """List the images of each class subdirectory of `directory`, recursively. Other files go to `skipped_paths`."""
    images_by_class: ImagesByClass = {}
    for class_directory in _list_subdirectories(directory, skipped_paths):
        image_paths = find_images(class_directory, skipped_paths)
        if not image_paths:
            raise ValueError(f"the class directory {class_directory} contains no images")
        images_by_class.setdefault(get_normalized_name(class_directory), []).extend(image_paths)
    return images_by_class


def check_class_spelling(domains: Sequence[TrainTestSplit], known_classes: Collection[str]) -> None:
    """Raise a `ValueError` if two class names differ only in letter case, whitespace or separators.

    Names that `known_classes` has both of are accepted, as are sibling directories that differ only in case.
    """
    sibling_groups = [set(images) for domain in domains for images in (domain.train, domain.test)]
    spellings: dict[str, list[str]] = {}
    for name in sorted(set(known_classes).union(*sibling_groups)):
        key = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", normalize("NFKC", name).casefold().strip())
        spellings.setdefault(key, []).append(name)
    for first, second in (pair for names in spellings.values() for pair in combinations(names, 2)):
        groups = [set(known_classes), *(sibling_groups if first.casefold() == second.casefold() else [])]
        if not any({first, second} <= group for group in groups):
            if second in known_classes:
                first, second = second, first
            raise ValueError(
                f"the class names {first!r} and {second!r} differ only in case or spacing; rename the directory "
                f"{second!r} to {first!r}, or pass --exact-class-names (exact_class_names=True) to keep both classes"
            )


def format_names(names: Iterable[str], max_count: int = 20) -> str:
    """Join the first `max_count` of `names`, and state the number of the others."""
    all_names = list(names)
    suffix = f" and {len(all_names) - max_count} more" if len(all_names) > max_count else ""
    return ", ".join(all_names[:max_count]) + suffix


def _get_split_word(directory: Path) -> str | None:
    """Return the word in `TRAIN_WORDS` or `TEST_WORDS` that names `directory`, if there is one."""
    match = SPLIT_NAME_PATTERN.fullmatch(directory.name.strip().lower())
    # "seg_train" with subdirectories is a split, and "freight_train" with images is a class.
    if not match or ((match["prefix"] or match["suffix"]) and not _has_mostly_subdirectories(directory)):
        return None
    return match["word"]


def _has_mostly_subdirectories(directory: Path) -> bool:
    subdirectories, image_paths = list_directory(directory)
    return len(subdirectories) > len(image_paths)


def _is_domain_name(name: str) -> bool:
    return DOMAIN_NAME_PATTERN.fullmatch(name.lower()) is not None


def _contains(directory: Path, path: Path) -> bool:
    return path.resolve().is_relative_to(directory.resolve())


def _list_subdirectories(directory: Path, skipped_paths: list[Path] | None) -> list[Path]:
    """Return the subdirectories of `directory`, which must have at least one and contain no image directly."""
    subdirectories, image_paths = list_directory(directory, skipped_paths)
    if image_paths:
        raise ValueError(f"{image_paths[0]} is not in a class directory; each class requires its own directory")
    if not subdirectories:
        raise ValueError(f"{directory} contains no class directories")
    return subdirectories
