"""PACS (Li et al. 2017), arranged as substitutes for CORe50 and Split DomainNet."""

import shutil
from pathlib import Path

import numpy as np

from avalanche_esn_muc.data.images import list_directory

DOMAIN_STREAM = "pacs-domains"
"""Trains all classes on each domain except the last, which is only tested."""
CROSS_DOMAIN_STREAM = "pacs-cross-domain"
"""Trains different classes on each domain except the last."""
STREAM_NAMES = (DOMAIN_STREAM, CROSS_DOMAIN_STREAM)


def create_stream_directory(pacs_directory: Path, stream_name: str, parent_directory: Path) -> Path:
    """Copy a stream's images from `pacs_directory` to `parent_directory / stream_name`, unless that exists.

    Args:
        pacs_directory: Contains <domain>/{train,test}/<class>.
        stream_name: One of `STREAM_NAMES`.
    """
    if (stream_directory := parent_directory / stream_name).exists():
        return stream_directory
    *train_domains, test_domain = list_directory(pacs_directory)[0]
    class_names = [directory.name for directory in list_directory(test_domain / "test")[0]]
    is_domain_incremental = stream_name == DOMAIN_STREAM
    sources = [(test_domain, "test", class_names)] if is_domain_incremental else []
    for domain, subset in zip(train_domains, np.array_split(class_names, len(train_domains)), strict=True):
        sources += [(domain, split, class_names if is_domain_incremental else subset) for split in ("train", "test")]
    partial_directory = parent_directory / f".{stream_name}.partial"
    for domain, split, names in sources:
        for name in names:
            shutil.copytree(domain / split / name, partial_directory / domain.name / split / name, dirs_exist_ok=True)
    return partial_directory.rename(stream_directory)
