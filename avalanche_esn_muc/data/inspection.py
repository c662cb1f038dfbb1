"""One decoding pass over image files, which validates them and records their content hashes and value ranges."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from avalanche_esn_muc.data.images import ImageSource, decode_image, raise_collected_errors
from avalanche_esn_muc.data.intensity import MIN_CONTRAST, Extrema, compute_extrema, convert_to_rgb
from avalanche_esn_muc.utils.progress import track_progress

MAX_DECODER_THREADS = 8
DECODE_CHUNK_SIZE = 64


class ImageInfo(NamedTuple):
    """Describe the content of an image file."""

    digest: str
    """A hash of the decoded pixels, which does not depend on the file's name, format or metadata."""
    extrema: Extrema | None
    """None for an 8-bit image."""
    high_byte_maximum: int | None
    """The largest value of a 16-bit color image, of which Pillow decodes only the high bytes. Otherwise None."""


type ImageInfos = dict[ImageSource, ImageInfo]

# Keyed by a hash of the path and the file's status, so that a process decodes an unchanged file once.
_info_cache: dict[int, ImageInfo] = {}


def inspect_readable_images(sources: Iterable[ImageSource], errors: list[str]) -> ImageInfos:
    """Decode each file in `sources`, and append a message to `errors` for each unreadable one."""
    chunks = list(batched((source for source in sources if isinstance(source, Path)), DECODE_CHUNK_SIZE))  # noqa: B911
    infos: ImageInfos = {}

    def inspect_chunk(paths: Sequence[Path]) -> ImageInfos:
        chunk_infos: ImageInfos = {}
        for path in paths:
            try:
                chunk_infos[path] = _inspect_image(path)
            except ValueError as error:
                errors.append(str(error))
            except OSError as error:
                errors.append(f"{path} is not a readable image ({error})")
        return chunk_infos

    with ThreadPoolExecutor(min(MAX_DECODER_THREADS, os.cpu_count() or 1)) as executor:
        for chunk_infos in track_progress(executor.map(inspect_chunk, chunks), "Validating images", len(chunks)):
            infos |= chunk_infos
    return infos


def inspect_images(sources: Iterable[ImageSource]) -> ImageInfos:
    """Decode each file in `sources`.

    Raises:
        ValueError: If files are unreadable, or if decoding the 16-bit color images leaves only black.
    """
    errors: list[str] = []
    infos = inspect_readable_images(sources, errors)
    raise_collected_errors(errors)
    maxima = {path: info.high_byte_maximum for path, info in infos.items() if info.high_byte_maximum is not None}
    if maxima and (maximum := max(maxima.values())) < 256 * MIN_CONTRAST:
        raise ValueError(
            f"the 16-bit color images, such as {next(iter(maxima))}, have values in [0, {256 * maximum + 255}], but "
            "only their high 8 bits can be decoded; scale them to [0, 65535] or convert them to 8 bits"
        )
    return infos


def list_extrema(sources: Iterable[ImageSource], infos: ImageInfos) -> list[Extrema]:
    """Return the extrema of the high-depth images among `sources`."""
    return [info.extrema for source in sources if (info := infos.get(source)) and info.extrema]


def _inspect_image(path: Path) -> ImageInfo:
    status = path.stat()
    key = hash((str(path), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    if key not in _info_cache:
        image, is_16_bit_color = decode_image(path)
        extrema = compute_extrema(image)
        digest = xxhash.xxh3_64(f"{image.size}".encode())
        digest.update(np.asarray(image, "<f4").tobytes() if extrema else convert_to_rgb(image).tobytes())
        high_byte_maximum = int(np.asarray(image.convert("RGB")).max()) if is_16_bit_color else None
        _info_cache[key] = ImageInfo(digest.hexdigest(), extrema, high_byte_maximum)
    return _info_cache[key]
