"""Directory layouts, image formats and preprocessing."""

import multiprocessing
import shutil
import struct
import zlib
from unicodedata import normalize

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image

from avalanche_esn_muc import Preprocessing, read_image
from avalanche_esn_muc.benchmarks import SplitImageFolder
from tests.support import (
    assert_identical,
    load_images_and_labels,
    make_image,
    make_model,
    make_strategy,
    train_strategy,
    write_image_directory,
)

EVAL_TRANSFORM = Preprocessing(size=(8, 8)).eval_transform
NO_SPLITS = (("", 10),)


def load_benchmark_content(root, n_experiences=None, **options):
    benchmark = SplitImageFolder(n_experiences, dataset_root=root, **options)
    return benchmark.class_names, [
        load_images_and_labels(experience) for experience in [*benchmark.train_stream, *benchmark.test_stream]
    ]


def assert_same_content(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=0)


def get_classes(stream):
    return [sorted(experience.classes_in_this_experience) for experience in stream]


def get_sizes(stream):
    return [len(experience.dataset) for experience in stream]


def test_classes_are_sorted_and_the_remainder_goes_to_the_first_experiences(tmp_path):
    benchmark = SplitImageFolder(3, dataset_root=write_image_directory(tmp_path, "gfedcba"))
    assert benchmark.class_names == list("abcdefg") and (benchmark.n_classes, benchmark.n_experiences) == (7, 3)
    assert get_classes(benchmark.train_stream) == get_classes(benchmark.test_stream) == [[0, 1, 2], [3, 4], [5, 6]]
    image, label, task = benchmark.train_stream[1].dataset[0]
    assert (image.shape, label, task) == ((3, 32, 32), 3, 0)


def test_shuffled_class_order_depends_on_the_seed(tmp_path):
    root = write_image_directory(tmp_path, "abcdefgh")
    orders = [SplitImageFolder(4, dataset_root=root, shuffle=True, seed=seed).class_names for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2] and sorted(orders[2]) == list("abcdefgh")


def test_known_classes_keep_their_ids(photos):
    benchmark = SplitImageFolder(dataset_root=photos, known_classes=["zebra", "cat"])
    assert benchmark.class_names == ["zebra", "cat", "ant", "bee", "dog"]
    assert get_classes(benchmark.train_stream) == [[1, 2, 3, 4]]


def test_directory_without_splits_gets_a_seeded_test_split(tmp_path):
    write_image_directory(tmp_path, "ab", (("", 100),))
    _, ((train, _), (test, test_labels)) = load_benchmark_content(tmp_path)
    assert all(10 <= count <= 30 for count in test_labels.bincount())
    assert len(torch.cat([train, test]).unique(dim=0)) == 200
    assert_same_content(load_benchmark_content(tmp_path), load_benchmark_content(tmp_path, seed=0))
    assert not load_benchmark_content(tmp_path, seed=1)[1][1][0].equal(test)


def test_class_named_train_is_not_read_as_a_split(tmp_path):
    assert load_benchmark_content(write_image_directory(tmp_path, ["bus", "train"], NO_SPLITS))[0] == ["bus", "train"]


@pytest.mark.parametrize("splits", [(("train", 6), ("test", 2)), (("", 8),)])
def test_each_domain_directory_is_one_experience(tmp_path, splits):
    write_image_directory(tmp_path / "photo", "ab", splits)
    write_image_directory(tmp_path / "sketch", "abc", splits)
    benchmark = SplitImageFolder(dataset_root=tmp_path)
    assert get_classes(benchmark.train_stream) == [[0, 1], [0, 1, 2]]
    assert np.add(get_sizes(benchmark.train_stream), get_sizes(benchmark.test_stream)).tolist() == [16, 24]
    with pytest.raises(ValueError, match="2 training domains"):
        SplitImageFolder(3, dataset_root=tmp_path)


def test_domains_argument_resolves_an_ambiguous_layout(tmp_path):
    for name in ("cat", "dog"):
        write_image_directory(tmp_path / name, ["indoors", "outdoors"], NO_SPLITS)
    with pytest.raises(ValueError, match=r"--no-domains .* cat, dog, or --domains .* indoors, outdoors"):
        SplitImageFolder(dataset_root=tmp_path)
    assert load_benchmark_content(tmp_path, known_classes=["cat"])[0] == ["cat", "dog"]
    assert load_benchmark_content(tmp_path, known_classes=["indoors"])[0] == ["indoors", "outdoors"]
    assert load_benchmark_content(tmp_path, domains=False)[0] == ["cat", "dog"]
    assert load_benchmark_content(tmp_path, domains=True)[0] == ["indoors", "outdoors"]


def test_domain_with_only_test_images_is_held_out(tmp_path):
    write_image_directory(tmp_path / "art", "ab", (("test", 5),), first_index=500)
    write_image_directory(tmp_path / "photo", "ab")
    benchmark = SplitImageFolder(dataset_root=tmp_path)
    assert (get_sizes(benchmark.train_stream), get_sizes(benchmark.test_stream)) == ([12], [4, 10])


@pytest.mark.parametrize(
    ("outer_names", "inner_names", "stray_path", "expected_message"),
    [
        (["apple", "whale"], ["2023", "2024"], None, "ambiguous"),
        (["2023", "2024"], ["apple", "whale"], "2023/cover.png", "cover.png is not in a class directory"),
        (["kitchen", "garden"], ["apple", "whale"], "garden/cover.png", "ambiguous"),
        (["photos"], ["apple", "whale"], None, "ambiguous"),
    ],
)
def test_nested_layout_is_not_guessed(tmp_path, outer_names, inner_names, stray_path, expected_message):
    for name in outer_names:
        write_image_directory(tmp_path / name, inner_names, NO_SPLITS)
    if stray_path:
        make_image("cover").save(tmp_path / stray_path)
    with pytest.raises(ValueError, match=expected_message):
        SplitImageFolder(dataset_root=tmp_path)


@pytest.mark.parametrize("class_names", [["A", "B", "a"], ["covid_test", "freight_train"]])
def test_unusual_class_names_are_kept(tmp_path, class_names):
    assert load_benchmark_content(write_image_directory(tmp_path, class_names, NO_SPLITS))[0] == class_names


def test_duplicates_and_unused_files_are_left_out_with_a_warning(photos):
    read_image(photos / "train/cat/0.png").save(photos / "test/dog/copy.bmp")
    (photos / "train/cat/raw.cr2").write_bytes(b"")
    with pytest.warns(UserWarning, match="left out 1 test images"), pytest.warns(UserWarning, match="raw.cr2"):
        assert get_sizes(SplitImageFolder(dataset_root=photos).test_stream) == [8]


def add_system_files(root):
    for directory in (root, root / "train", root / "train/cat"):
        for name in (".DS_Store", "._0.png", "Thumbs.db", "desktop.ini", "notes.txt"):
            (directory / name).write_bytes(b"metadata")
        for name in ("__MACOSX", ".ipynb_checkpoints", "@eaDir"):
            (directory / name).mkdir()
            make_image("other").save(directory / name / "0.png")


def uppercase_extensions(root):
    for path in list(root.rglob("*.png")):
        path.rename(path.with_suffix(".PNG"))


def nest_some_images(root):
    for directory in list(root.glob("*/*")):
        (directory / "more photos/été").mkdir(parents=True)
        for path in sorted(directory.glob("*.png"))[1:]:
            path.rename(directory / "more photos/été" / path.name)


def nest_all_images(root):
    for path in list(root.glob("*/*/*.png")):
        (path.parent / path.stem).mkdir()
        path.rename(path.parent / path.stem / "image.png")


@pytest.mark.parametrize(
    "modify_directory",
    [
        add_system_files,
        uppercase_extensions,
        nest_some_images,
        nest_all_images,
        lambda root: (root / "test").rename(root / "val"),
        lambda root: (root / "test").rename(root / "Test"),
        lambda root: (root / "train").rename(root / "TRAIN"),
        lambda root: (root / "test").rename(root / "eval"),
        lambda root: [(root / "train").rename(root / "training_set"), (root / "test").rename(root / "test_set")],
        lambda root: [(root / name).rename(root / f"seg_{name}") for name in ("train", "test")],
    ],
)
def test_equivalent_layout_gives_the_same_images(photos, modify_directory):
    expected = load_benchmark_content(photos, 2)
    modify_directory(photos)
    assert_same_content(load_benchmark_content(photos, 2), expected)


def test_class_names_match_across_unicode_normalization_forms(tmp_path):
    write_image_directory(tmp_path, [normalize("NFD", "crème brûlée"), "tea"], (("train", 2),))
    write_image_directory(tmp_path, ["crème brûlée", "tea"], (("test", 1),), first_index=500)
    assert load_benchmark_content(tmp_path)[0] == ["crème brûlée", "tea"]


def rotate_with_exif_orientation(image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif, "quality": 100, "subsampling": 0}


COLOR_IMAGE = Image.fromarray(np.stack([*np.mgrid[20:236:9, 20:236:6], np.full((24, 36), 90)], axis=2).astype(np.uint8))
GRAYSCALE_IMAGE = COLOR_IMAGE.convert("L")
ENCODINGS = {
    "a.jpg": (COLOR_IMAGE, {"quality": 98}, COLOR_IMAGE, 4),
    "a.webp": (COLOR_IMAGE, {"lossless": True}, COLOR_IMAGE, 0),
    "a.tiff": (COLOR_IMAGE, {}, COLOR_IMAGE, 0),
    "a.heic": (COLOR_IMAGE, {"quality": -1, "chroma": 444}, COLOR_IMAGE, 4),
    "a.bmp": (COLOR_IMAGE, {}, COLOR_IMAGE, 0),
    "rgba.png": (COLOR_IMAGE.convert("RGBA"), {}, COLOR_IMAGE, 0),
    "transparent.png": (Image.new("RGBA", (9, 9)), {}, Image.new("RGB", (9, 9), "white"), 0),
    "cmyk.jpg": (COLOR_IMAGE.convert("CMYK"), {"quality": 98}, COLOR_IMAGE, 4),
    "cmyk.tif": (COLOR_IMAGE.convert("CMYK"), {}, COLOR_IMAGE, 0),
    "palette.png": (COLOR_IMAGE.quantize(), {}, COLOR_IMAGE.quantize().convert("RGB"), 0),
    "grayscale.png": (GRAYSCALE_IMAGE, {}, GRAYSCALE_IMAGE.convert("RGB"), 0),
    "16-bit.png": (Image.fromarray(np.asarray(GRAYSCALE_IMAGE).astype(np.uint16) * 257), {}, GRAYSCALE_IMAGE, 0),
    "16-bit.tif": (Image.fromarray(np.asarray(GRAYSCALE_IMAGE).astype(">u2") * np.uint16(257)), {}, GRAYSCALE_IMAGE, 0),
    "rotated.jpg": (*rotate_with_exif_orientation(COLOR_IMAGE), COLOR_IMAGE, 4),
    "large.png": (COLOR_IMAGE.resize((144, 240), Image.Resampling.NEAREST), {}, COLOR_IMAGE, 2),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_decoded_image_does_not_depend_on_the_file_format(tmp_path, name):
    image, options, expected, max_pixel_error = ENCODINGS[name]
    (pillow_heif.from_pillow(image) if name.endswith(".heic") else image).save(tmp_path / name, **options)
    torch.testing.assert_close(
        EVAL_TRANSFORM(read_image(tmp_path / name)), EVAL_TRANSFORM(expected), rtol=0, atol=max_pixel_error * 4.01 / 255
    )


def test_eval_transform_is_a_bicubic_resize_followed_by_normalization():
    preprocessing = Preprocessing(size=(6, 10), mean=(0.1, 0.2, 0.3), std=(0.4, 0.5, 0.6))
    expected = (np.asarray(COLOR_IMAGE.resize((10, 6), Image.Resampling.BICUBIC)) / 255 - (0.1, 0.2, 0.3)) / (
        0.4,
        0.5,
        0.6,
    )
    for image in (COLOR_IMAGE, np.array(COLOR_IMAGE), torch.tensor(np.array(COLOR_IMAGE)).permute(2, 0, 1)):
        np.testing.assert_allclose(preprocessing.eval_transform(image).permute(1, 2, 0), expected, atol=1e-6)
    assert preprocessing.train_transform(COLOR_IMAGE).shape == (3, 6, 10)
    with pytest.raises(ValueError, match="raw pixels"):
        preprocessing.eval_transform(torch.randn(3, 8, 8))


def set_header_size(root, side):
    """Rewrite the header of one PNG file to declare `side` x `side` pixels."""
    path = root / "train/cat/0.png"
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize(
    ("modify_directory", "expected_message"),
    [
        (lambda root: (root / "test/dog/1.png").write_bytes(b""), "1.png is not a readable image"),
        (
            lambda root: (path := root / "train/bee/3.png").write_bytes(path.read_bytes()[:200]),
            "3.png is not a readable",
        ),
        (lambda root: (root / "train/bee/phone.HEIC").write_bytes(b"ftypheic"), "phone.HEIC is not a readable"),
        (lambda root: set_header_size(root, 9000), "0.png exceeds the limit of 80,000,000 pixels"),
        (lambda root: set_header_size(root, 50000), "0.png exceeds the limit"),
        (lambda root: (root / "train/emu").mkdir(), "emu contains no images"),
        (lambda root: shutil.rmtree(root / "train/cat"), "no training images: cat"),
        (lambda root: make_image("x").save(root / "train/loose.png"), "loose.png is not in a class directory"),
        (lambda root: write_image_directory(root / "extra", ["emu"], NO_SPLITS), "extra is next to .* its 10 images"),
        (lambda root: (root / "test").rename(root / "unseen"), "unseen is next to the split directory train"),
        (lambda root: (root / "test/cat").rename(root / "test/Cat"), "'Cat' and 'cat' differ only in case"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_invalid_directory_raises_error_with_the_cause(photos, modify_directory, expected_message):
    modify_directory(photos)
    with pytest.raises(ValueError, match=expected_message):
        SplitImageFolder(dataset_root=photos)


@pytest.mark.parametrize("method", ["esn", "muc-mas"])
def test_loader_workers_do_not_change_the_result_without_augmentation(photos, method):
    # The fork server preloads a script's imports. Under pytest, each worker would import torch again.
    multiprocessing.set_forkserver_preload(["tests.support"])
    benchmark = SplitImageFolder(2, dataset_root=photos, train_transform=EVAL_TRANSFORM, eval_transform=EVAL_TRANSFORM)
    strategy = make_strategy(method, train_epochs=1)
    strategy.train(benchmark.train_stream, num_workers=1)
    assert_identical(strategy.model, train_strategy(method, benchmark, train_epochs=1).model)


def test_network_with_batch_norm_trains_when_the_last_batch_has_one_image(tmp_path):
    write_image_directory(
        write_image_directory(tmp_path, "a", (("train", 3), ("test", 1))), "b", (("train", 2), ("test", 1))
    )
    benchmark = SplitImageFolder(dataset_root=tmp_path, train_transform=EVAL_TRANSFORM, eval_transform=EVAL_TRANSFORM)
    model = make_model("muc-lwf")
    model.extractor.append(torch.nn.BatchNorm1d(16))
    assert train_strategy("muc-lwf", benchmark, model, train_mb_size=4).clock.train_iterations == 2
