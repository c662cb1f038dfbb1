"""Miniature versions of the public datasets, in their official file layouts."""

import hashlib
import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np
from scipy.io import savemat

from tests.support import make_image


def encode_image(name, index=0, image_format="PNG", mode="RGB"):
    content = io.BytesIO()
    make_image(name, index).convert(mode).save(content, image_format)
    return content.getvalue()


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


def create_archive(name, files):
    content = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(content, "w") as archive:
            for path, data in files.items():
                archive.writestr(path, data)
    else:
        with tarfile.open(fileobj=content, mode="w:gz") as archive:
            for path, data in files.items():
                entry = tarfile.TarInfo(path)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


def write_files(root, files):
    for path, data in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    return root


def make_cifar(dataset_class, monkeypatch, class_count):
    """Return CIFAR files whose pixels equal their labels, and patch torchvision's MD5 sums to match."""
    labels = [*range(class_count)][::-1] * 2
    batch = pickle.dumps({"data": np.repeat(np.uint8(labels), 3072).reshape(-1, 3072), "labels": labels})
    meta = pickle.dumps({dataset_class.meta["key"]: [f"class {label:03}" for label in range(class_count)]})
    files = {
        dataset_class.train_list[0][0]: batch,
        dataset_class.test_list[0][0]: batch,
        dataset_class.meta["filename"]: meta,
    }
    monkeypatch.setattr(dataset_class, "meta", dataset_class.meta | {"md5": compute_md5(meta)})
    for split in ("train_list", "test_list"):
        monkeypatch.setattr(dataset_class, split, [[getattr(dataset_class, split)[0][0], compute_md5(batch)]])
    return {f"{dataset_class.base_folder}/{name}": data for name, data in files.items()}


def make_mnist():
    labels = np.arange(10, dtype=np.uint8)
    images = struct.pack(">4i", 2051, 10, 28, 28) + np.repeat(labels, 28 * 28).tobytes()
    contents = {"images-idx3-ubyte": images, "labels-idx1-ubyte": struct.pack(">2i", 2049, 10) + labels.tobytes()}
    return {f"{split}-{name}": data for split in ("train", "t10k") for name, data in contents.items()}


def make_svhn():
    """Return an SVHN file, in which the digit 0 has the label 10."""
    content, labels = io.BytesIO(), np.arange(1, 11, dtype=np.uint8)
    savemat(content, {"X": np.broadcast_to(labels % 10, (32, 32, 3, 10)), "y": labels[:, None]})
    return content.getvalue()


def make_not_mnist(subset_name):
    files = {f"notMNIST_{subset_name}/{letter}/font.png": encode_image(letter, mode="L") for letter in "ABCDEFGHIJ"}
    return files | {
        f"notMNIST_{subset_name}/A/empty.png": b"",
        f"notMNIST_{subset_name}/A/corrupt.png": encode_image("A")[:60],
    }


def make_tiny_imagenet():
    names = ["n03", "n01", "n04", "n02"]
    files = {"wnids.txt": "\n".join(names).encode(), "test/images/test_0.JPEG": encode_image("x", image_format="JPEG")}
    for class_index, name in enumerate(names):
        files |= {f"train/{name}/images/{name}_{n}.JPEG": encode_image(name, n, "JPEG") for n in range(3)}
        files |= {
            f"train/{name}/{name}_boxes.txt": b"",
            f"val/images/val_{class_index}.JPEG": encode_image(name, 9, "JPEG"),
        }
    lines = [f"val_{class_index}.JPEG\t{name}\t0\t0\t9\t9\r\n" for class_index, name in enumerate(names)]
    files["val/val_annotations.txt"] = "".join(lines).encode()
    return {f"tiny-imagenet-200/{path}": data for path, data in files.items()}


def make_core50():
    return {
        f"core50_128x128/s{session}/o{object_id}/C_{session:02}_{object_id:02}_{n:03}.png": encode_image(
            str(object_id), session
        )
        for session in range(1, 12)
        for object_id in (1, 2, 10)
        for n in range(2)
    }


def make_domainnet(domain, names):
    """Return a domain's images and its two lists. Class i has i + 1 training images and one test image."""
    paths = {
        "train": [(f"{domain}/{name}/{n}.jpg", i) for i, name in enumerate(names) for n in range(i + 1)],
        "test": [(f"{domain}/{name}/test.jpg", i) for i, name in enumerate(names)],
    }
    images = {path: encode_image(domain, image_format="JPEG") for pairs in paths.values() for path, _ in pairs}
    return images, {split: "".join(f"{p} {i}\n" for p, i in pairs).encode() for split, pairs in paths.items()}
