"""Listing and decoding of image files."""

import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple
from unicodedata import normalize

from PIL import Image, ImageFile, ImageOps, JpegImagePlugin, UnidentifiedImageError
from torch.utils.data import Dataset

from avalanche_esn_muc.data.intensity import IntensityRange, convert_to_rgb

MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 260_000_000
LARGE_JPEG_REDUCTION = 4
"""A JPEG with more than `MAX_PIXELS` pixels is decoded with each side divided by this."""
MAX_REPORTED_ERRORS = 10

EXTENSIONS = tuple(f".{name}" for name in "jpg jpeg jfif png webp tif tiff bmp gif ppm pgm avif heic heif".split())  # noqa: SIM905
IGNORED_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "Thumbs.db"}

_pixel_limit_lock = threading.Lock()


class DatasetItemRef(NamedTuple):
    """Refer to an image that has no file: `dataset[item_index][0]` of a torchvision dataset."""

    dataset: Any
    item_index: int


ImageSource = Path | DatasetItemRef


def get_normalized_name(path: Path) -> str:
    """Return the last component of `path` in Unicode form NFC, so that names compare equal across file systems."""
    return normalize("NFC", path.name)


def list_directory(directory: Path, skipped_paths: list[Path] | None = None) -> tuple[list[Path], list[Path]]:
    """List the direct children of `directory`, except hidden entries and those in `IGNORED_NAMES`.

    Args:
        directory: The directory to list.
        skipped_paths: Receives the files that may be images but are not listed: hidden image files, and visible files
            with another extension.

    Returns:
        The subdirectories and the image files, each sorted by normalized name.
    """
    with os.scandir(directory) as scanner:
        # macOS stores the metadata of a file NAME in "._NAME".
        entries = [entry for entry in scanner if not entry.name.startswith("._") and entry.name not in IGNORED_NAMES]
    subdirectories, image_paths = [], []
    for entry in sorted(entries, key=lambda entry: normalize("NFC", entry.name)):
        path, is_visible = directory / entry.name, not entry.name.startswith(".")
        has_image_extension = entry.name.lower().endswith(EXTENSIONS)
        if entry.is_dir():
            subdirectories += [path] if is_visible else []
        elif is_visible and has_image_extension:
            image_paths.append(path)
        elif skipped_paths is not None and (is_visible or has_image_extension):
            skipped_paths.append(path)
    return subdirectories, image_paths


def find_images(directory: Path, skipped_paths: list[Path] | None = None) -> list[Path]:
    """Apply `list_directory` recursively, and return the images in an order that is the same on every file system."""
    subdirectories, image_paths = list_directory(directory, skipped_paths)
    return image_paths + [path for subdirectory in subdirectories for path in find_images(subdirectory, skipped_paths)]


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """Decode an image file and apply its EXIF orientation. A JPEG with more than `MAX_PIXELS` pixels is reduced.

    Raises:
        ValueError: If the file cannot be decoded or has too many pixels. The message contains `path`.
    """
    return decode_image(Path(path))[0]


def decode_image(path: Path) -> tuple[Image.Image, bool]:
    """Return the result of `read_image`, and whether the file has 16-bit color, which Pillow truncates to 8 bits."""
    try:
        with path.open("rb") as file:
            image = _open_image(file)
            is_16_bit_color = image.mode.startswith("RGB") and any(";16" in str(tile.args) for tile in image.tile)
            image.load()
    except Image.DecompressionBombError:
        raise ValueError(f"{path} exceeds the limit of {MAX_PIXELS:,} pixels ({MAX_JPEG_PIXELS:,} for JPEG)") from None
    except UnidentifiedImageError as error:
        raise ValueError(f"{path} is not a readable image (unknown format)") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise ValueError(f"{path} is not a readable image ({error})") from error
    # Pillow rotates the pixels before it rewrites the EXIF data, which fails if any tag is malformed.
    with suppress(AttributeError, OSError, SyntaxError, TypeError, ValueError, ArithmeticError, struct.error):
        ImageOps.exif_transpose(image, in_place=True)
    return image, is_16_bit_color


def _open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    if file.read(8)[4:] == b"ftyp":
        _register_heif_plugin()
    try:
        image = Image.open(file)
    except Image.DecompressionBombError:
        # Pillow rejects a 200-megapixel photo before `draft` can reduce it, and its limit is a global variable.
        with _pixel_limit_lock:
            previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS
            try:
                image = Image.open(file)
            finally:
                Image.MAX_IMAGE_PIXELS = previous_limit
    if isinstance(image, JpegImagePlugin.JpegImageFile) and MAX_PIXELS < image.width * image.height <= MAX_JPEG_PIXELS:
        image.draft(None, (image.width // LARGE_JPEG_REDUCTION, image.height // LARGE_JPEG_REDUCTION))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@cache
def _register_heif_plugin() -> None:
    # Registration changes Pillow for the whole process, so it waits until a file requires it.
    from pillow_heif import register_heif_opener

    register_heif_opener()


def iterate_readable_images(paths: Sequence[Path], errors: list[str]) -> Iterator[tuple[Path, Image.Image]]:
    """Yield each readable path with its image, and append a message to `errors` for each other path."""
    for path in paths:
        try:
            yield path, read_image(path)
        except ValueError as error:
            errors.append(str(error))


def raise_collected_errors(errors: Sequence[str]) -> None:
    """Raise one `ValueError` with up to `MAX_REPORTED_ERRORS` of the messages in `errors`, unless it is empty."""
    if errors:
        omitted_count = len(errors) - MAX_REPORTED_ERRORS
        suffix = f"; and {omitted_count} more" if omitted_count > 0 else ""
        raise ValueError("; ".join(sorted(errors)[:MAX_REPORTED_ERRORS]) + suffix)


class ImageSourceDataset(Dataset[tuple[Image.Image, int]]):
    """Provide `(image, target)` pairs, decoding each image to RGB on access.

    Args:
        sources: The images.
        targets: The class id of each image. Default: all 0.
        intensity_range: As in `Preprocessing`.
    """

    def __init__(
        self, sources: Sequence[ImageSource], targets: Sequence[int] = (), intensity_range: IntensityRange = None
    ) -> None:
        self.intensity_range = intensity_range
        self.sources, self.targets = sources, list(targets) or [0] * len(sources)

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        source = self.sources[index]
        image = source.dataset[source.item_index][0] if isinstance(source, DatasetItemRef) else read_image(source)
        return convert_to_rgb(image, self.intensity_range), self.targets[index]
