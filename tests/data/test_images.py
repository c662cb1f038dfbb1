"""Decoding of unusual image files, and the intensity range of high-depth images."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from avalanche_esn_muc import Preprocessing, read_image
from avalanche_esn_muc.data import images
from avalanche_esn_muc.data.inspection import inspect_images
from avalanche_esn_muc.data.intensity import Extrema, convert_to_rgb, infer_intensity_range

LEVELS = np.arange(256).reshape(16, 16)


def convert_values(values, intensity_range):
    transform = Preprocessing(size=(8, 8), intensity_range=intensity_range).eval_transform
    return np.asarray(transform.to_pil_image(Image.fromarray(values)))[..., 0]


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("float32", 0, 1), ("float32", 0, 65535), ("int32", -1000, 3000), ("uint16", 0, 1023), ("uint16", 0, 4095)],
)
def test_high_depth_image_is_scaled_by_the_range_or_rejected_without_one(dtype, low, high):
    values = (low + (LEVELS + 0.5) / 256 * (high - low)).astype(dtype)
    np.testing.assert_array_equal(convert_values(values, (low, high)), LEVELS)
    with pytest.raises(ValueError, match=rf"values in \[{values.min():g}, {values.max():g}\]"):
        convert_values(values, None)


def test_values_outside_the_range_are_clipped():
    assert convert_values(np.float32([[-5, np.nan, 0.5, 7, np.inf]]), (0, 1)).tolist() == [[0, 0, 128, 255, 255]]


def test_format_1_preprocessing_mirrors_and_converts_as_version_0_1_0():
    preprocessing = Preprocessing.from_json({"size": [8, 8]})
    assert preprocessing.flip and Preprocessing.from_json(preprocessing.to_json()) == preprocessing
    for values in (np.arange(65536, dtype=np.uint16).reshape(256, 256), LEVELS.astype(np.uint16) * 4):
        np.testing.assert_array_equal(convert_values(values, preprocessing.intensity_range), values >> 8)
    floats = Image.fromarray(LEVELS.astype(np.float32) * 1.3 - 9)
    assert convert_to_rgb(floats, preprocessing.intensity_range).tobytes() == floats.convert("RGB").tobytes()


@pytest.mark.parametrize(
    ("found", "expected"),
    [((0.1, 0.9), (0, 1)), ((90, 4000), (0, 4095)), ((0, 900), (0, 1023)), ((29e3, 31e3), (29e3, 31e3))],
)
def test_inferred_range_is_standard_only_if_the_values_fill_it(found, expected):
    assert infer_intensity_range([Extrema(*found, is_float=False)]) == expected


@pytest.mark.parametrize("flip", [True, False])
def test_training_transform_mirrors_only_with_flip(flip):
    transform = Preprocessing(size=(7, 7), flip=flip).train_transform
    samples = [transform(Image.fromarray(LEVELS.T.astype(np.uint8))) for _ in range(20)]
    assert any(sample[0, 0, 0] > sample[0, 0, -1] for sample in samples) == flip


ORIENTATION_AND_MISTYPED_TAG = b"II*\0" + struct.pack("<IHHHIIHHI4s", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72") + bytes(4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "expected_size"), [(ORIENTATION_AND_MISTYPED_TAG, (10, 20)), (b"garbage!", (20, 10)), (b"II*", (20, 10))]
)
def test_malformed_exif_does_not_prevent_decoding(tmp_path, suffix, exif, expected_size):
    Image.new("RGB", (20, 10)).save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + exif)
    assert read_image(tmp_path / f"a.{suffix}").size == expected_size


def test_large_jpeg_is_decoded_at_a_reduced_size(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    Image.new("L", (80, 40), 77).save(tmp_path / "a.jpg")
    image = read_image(tmp_path / "a.jpg")
    assert (image.size, image.getextrema()) == ((20, 10), (77, 77)) and Image.MAX_IMAGE_PIXELS == 1000


def test_12_bit_color_image_is_rejected(tmp_path):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)]
    chunks += [b"IDAT" + zlib.compress(struct.pack(">BHHH", 0, 4000, 2000, 100)), b"IEND"]
    body = b"".join(struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    with pytest.raises(ValueError, match=r"16-bit color images.* \[0, 4095\]"):
        inspect_images([tmp_path / "a.png"])
