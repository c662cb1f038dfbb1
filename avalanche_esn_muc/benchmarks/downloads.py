"""Atomic download and extraction of datasets."""

import gzip
import hashlib
import math
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import Request, urlopen

from filelock import FileLock

from avalanche_esn_muc.utils.progress import track_progress

CHUNK_BYTES = 2**20
TIMEOUT_SECONDS = 60
USER_AGENT = "avalanche-esn-muc"
"""The host of notMNIST answers urllib's default user agent with HTTP 406."""
ARCHIVE_SUFFIXES = (".zip", ".tar.gz")
DOWNLOAD_ERRORS = (OSError, RuntimeError, EOFError, HTTPException, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def download_if_missing(target_path: Path, url: str, md5: str | None = None) -> Path:
    """Create `target_path` from `url`, unless it exists.

    A copy of the archive in the parent directory of `target_path` is used instead of downloading it.

    Args:
        target_path: The downloaded file, or the top-level directory of the archive after extraction.
        url: The address of the file or archive.
        md5: The expected MD5 sum. If None, only `Content-Length` and the archive's checksums are verified.

    Returns:
        `target_path`.

    Raises:
        ValueError: If the download fails. The message says where to put the file manually.
    """
    filename = url.rpartition("/")[2]

    def populate_directory(staging_directory: Path) -> None:
        file_path = target_path.with_name(filename)
        if not file_path.is_file():
            file_path = staging_directory / filename
            _fetch_file(url, file_path)
        if md5:
            with file_path.open("rb") as file:
                if (actual_md5 := hashlib.file_digest(file, "md5").hexdigest()) != md5:
                    raise OSError(f"the MD5 sum of {filename} must be {md5}, got {actual_md5}")
        if filename.endswith(ARCHIVE_SUFFIXES):
            _extract_archive(file_path, staging_directory)

    _create_atomically(target_path, populate_directory, f"Download {url} and put it in {target_path.parent}")
    return target_path


def load_torchvision_dataset(dataset_class: Any, target_path: Path, **kwargs: Any) -> Any:
    """Load a torchvision dataset, downloading it atomically if `target_path` is missing.

    Args:
        dataset_class: The torchvision class.
        target_path: The file or directory that `dataset_class` creates in its root directory.
        **kwargs: Passed to `dataset_class`.
    """
    error_hint = f"Put the extracted files of {dataset_class.__name__} in {target_path}, in torchvision's layout"
    _create_atomically(target_path, lambda directory: dataset_class(directory, download=True, **kwargs), error_hint)
    try:
        return dataset_class(target_path.parent, **kwargs)
    except RuntimeError as error:
        raise ValueError(f"{target_path} is incomplete or corrupt. {error_hint}") from error


def _create_atomically(target_path: Path, populate_directory: Callable[[Path], object], error_hint: str) -> None:
    """Call `populate_directory` on a temporary directory, then move the entry named like `target_path` out of it."""
    if target_path.exists():
        return
    staging_prefix = f".{target_path.name}.partial-"
    try:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target_path.with_name(f".{target_path.name}.lock")):
            for stale_directory in target_path.parent.glob(f"{staging_prefix}*"):
                shutil.rmtree(stale_directory)
            if not target_path.exists():
                with TemporaryDirectory(prefix=staging_prefix, dir=target_path.parent) as staging_directory:
                    populate_directory(Path(staging_directory))
                    Path(staging_directory, target_path.name).rename(target_path)
    except DOWNLOAD_ERRORS as error:
        raise ValueError(f"{target_path} is missing, and downloading it failed ({error}). {error_hint}") from error


def _fetch_file(url: str, path: Path) -> None:
    with (
        urlopen(Request(url, headers={"User-Agent": USER_AGENT}), timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
    ):
        expected_bytes = int(response.headers.get("Content-Length", 0))
        chunks = iter(lambda: response.read(CHUNK_BYTES), b"")
        chunk_count = math.ceil(expected_bytes / CHUNK_BYTES) or None
        file.writelines(track_progress(chunks, f"Downloading {path.name} (MiB)", chunk_count))
        if file.tell() < expected_bytes:
            raise OSError(f"received {file.tell()} of {expected_bytes} bytes")


def _extract_archive(archive_path: Path, output_directory: Path) -> None:
    if archive_path.suffix == ".zip":
        with zipfile.ZipFile(archive_path) as zip_file:
            zip_file.extractall(output_directory)
        return
    with gzip.open(archive_path) as stream, tarfile.open(fileobj=stream, mode="r|") as tar_file:
        tar_file.extractall(output_directory, filter="data")
        # gzip verifies its checksum only at the end of the stream, which follows the last entry.
        stream.read()
