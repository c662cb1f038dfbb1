"""The papers' datasets, read from their official layouts and downloaded from a server on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from avalanche.benchmarks.datasets import TinyImagenet, dataset_utils
from avalanche.benchmarks.datasets.core50 import core50_data
from torchvision.datasets import CIFAR10, CIFAR100, MNIST, SVHN, FashionMNIST

from avalanche_esn_muc.benchmarks import FiveDatasets, SplitDomainNet, domainnet, five_datasets
from avalanche_esn_muc.benchmarks.downloads import download_if_missing
from avalanche_esn_muc.benchmarks.named import DATASETS, detect_dataset, list_ood_sources, read_dataset
from avalanche_esn_muc.cli import main
from avalanche_esn_muc.runs.config import DATASET_NAMES, RunConfig
from avalanche_esn_muc.runs.resolution import resolve_run
from tests.benchmarks import official_layouts as official
from tests.benchmarks.official_layouts import compute_md5, create_archive, write_files
from tests.support import write_image_directory

ARRAY_TRANSFORMS = {"train_transform": np.array, "eval_transform": np.array}


class FileServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), FileRequestHandler)
        self.url, self.files, self.requests, self.truncate_responses = (
            f"http://127.0.0.1:{self.server_port}",
            {},
            [],
            False,
        )

    def add_file(self, name, content):
        self.files[f"/{name}"] = content if isinstance(content, bytes) else create_archive(name, content)
        return f"{self.url}/{name}", compute_md5(self.files[f"/{name}"])


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path)
        is_default_agent = self.headers["User-Agent"].startswith("Python-urllib")
        if is_default_agent and "notMNIST" in self.path:
            self.send_error(406)
            return
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if self.command == "GET" and content:
            self.wfile.write(content[: len(content) // 2] if self.server.truncate_responses else content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Redirect every download address to a loopback server, and Avalanche's data directory to `tmp_path`."""
    with FileServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setitem(dataset_utils.AVALANCHE_CONFIG, "dataset_location", str(tmp_path / "home"))
        for module, name in (
            (domainnet, "DOMAINNET_URL"),
            (domainnet, "AUTHORS_LISTS_URL"),
            (five_datasets, "NOT_MNIST_URL"),
        ):
            monkeypatch.setattr(module, name, server.url)
        for dataset_class in (CIFAR10, CIFAR100):
            monkeypatch.setattr(dataset_class, "url", f"{server.url}/{dataset_class.filename}")
        for dataset_class in (MNIST, FashionMNIST):
            monkeypatch.setattr(dataset_class, "mirrors", [f"{server.url}/"])
        splits = {split: [f"{server.url}/{name}", name, "0"] for split, (_, name, _) in SVHN.split_list.items()}
        monkeypatch.setattr(SVHN, "split_list", splits)
        monkeypatch.setattr(TinyImagenet, "filename", ("", f"{server.url}/tiny-imagenet-200.zip"))
        monkeypatch.setattr(core50_data, "data", [("", f"{server.url}/core50_128x128.zip", "0")])
        yield server
        server.shutdown()


def serve_cifar(server, monkeypatch, dataset_class, class_count):
    monkeypatch.setattr(
        dataset_class,
        "tgz_md5",
        server.add_file(dataset_class.filename, official.make_cifar(dataset_class, monkeypatch, class_count))[1],
    )


def serve_svhn(server):
    for entry in SVHN.split_list.values():
        entry[2] = server.add_file(entry[1], official.make_svhn())[1]


def list_names_without_locks(directory):
    return sorted(path.name for path in directory.iterdir() if not path.name.endswith(".lock"))


def run_train_command(*arguments):
    assert main(["train", "--epochs=1", "--out=run", *map(str, arguments)]) == 0
    return json.loads(Path("run/results.json").read_text())


@pytest.mark.parametrize("name", ["set.zip", "set.tar.gz"])
def test_archive_is_downloaded_once_and_leaves_no_temporary_files(name, server, tmp_path):
    url, checksum = server.add_file(name, {"set/a.txt": b"a"})
    (tmp_path / "data/.set.partial-of-a-killed-process").mkdir(parents=True)
    for _ in range(2):
        assert (download_if_missing(tmp_path / "data/set", url, checksum) / "a.txt").read_bytes() == b"a"
    assert len(server.requests) == 1 and list_names_without_locks(tmp_path / "data") == ["set"]


@pytest.mark.parametrize("fault", ["missing", "truncated", "MD5", "flipped byte", "other content"])
@pytest.mark.parametrize("name", ["set.zip", "set.tar.gz"])
def test_failed_download_leaves_no_files_and_gives_manual_instructions(fault, name, server, tmp_path):
    noise = np.random.default_rng(0).bytes(5000)
    url, _ = server.add_file(name, {"other/a" if fault == "other content" else "set/a": noise})
    server.truncate_responses = fault == "truncated"
    if fault == "flipped byte":
        server.files[f"/{name}"] = content = bytearray(server.files[f"/{name}"])
        content[2000] ^= 1
    if fault == "missing":
        server.files.clear()
    with pytest.raises(ValueError, match=f"Download {url} and put it in {tmp_path / 'data'}"):
        download_if_missing(tmp_path / "data/set", url, "0" * 32 if fault == "MD5" else None)
    assert list_names_without_locks(tmp_path / "data") == []
    (tmp_path / "data" / name).write_bytes(create_archive(name, {"set/a": noise}))
    assert (download_if_missing(tmp_path / "data/set", url) / "a").read_bytes() == noise


def test_five_datasets_has_the_papers_order_offset_labels_and_rgb_images(server, monkeypatch):
    serve_cifar(server, monkeypatch, CIFAR10, 10)
    serve_svhn(server)
    resources = [
        (f"{name}.gz", server.add_file(f"{name}.gz", gzip.compress(data))[1])
        for name, data in official.make_mnist().items()
    ]
    for dataset_class in (MNIST, FashionMNIST):
        monkeypatch.setattr(dataset_class, "resources", resources)
    for subset_name in ("large", "small"):
        server.add_file(f"notMNIST_{subset_name}.tar.gz", official.make_not_mnist(subset_name))
    benchmark = FiveDatasets(return_task_id=True, **ARRAY_TRANSFORMS)
    dataset_names = [name.partition("/")[0] for name in benchmark.class_names[::10]]
    assert dataset_names == ["cifar10", "mnist", "notmnist", "fashion-mnist", "svhn"] and benchmark.n_experiences == 5
    for stream in (benchmark.train_stream, benchmark.test_stream):
        for index, experience in enumerate(stream):
            assert sorted(experience.classes_in_this_experience) == list(range(10 * index, 10 * index + 10))
            for image, label, task in experience.dataset:
                assert image.shape[2] == 3 and task == experience.task_label == index
                assert index == 2 or (image == label % 10).all()
    assert len(benchmark.train_stream[2].dataset) == len(benchmark.test_stream[2].dataset) == 10
    server.files.clear()
    assert len(read_dataset(Path("five-datasets"))) == len(read_dataset(Path("home/five-datasets"))) == 5


def test_missing_dataset_prints_single_line_error(capsys):
    assert main(["train", "--method=lwf", "--data=cifar100", "--out=run"]) == 1
    assert "Put the extracted files of CIFAR100 in" in capsys.readouterr().err.splitlines()[-1]
    assert not Path("run").exists() and list_names_without_locks(Path("home/cifar100")) == []


def test_cifar100_follows_each_papers_class_order(server, monkeypatch, small_resnet):
    serve_cifar(server, monkeypatch, CIFAR100, 20)
    serve_svhn(server)
    names = [f"class {label:03}" for label in range(20)]
    for data in ("cifar100", "home/cifar100", "home/cifar100/cifar-100-python"):
        splits = resolve_run(RunConfig(method="esn", data=Path(data))).splits
        assert [list(split.train) for split in splits] == [names[start : start + 2] for start in range(0, 20, 2)]
    results = run_train_command("--method=muc-lwf", "--data=cifar100", "--ood=svhn", "--experiences=2")
    order = sum(results["stage_classes"], [])  # noqa: RUF017
    assert sorted(order) == names != order
    assert [results["settings"][name]["name"] for name in ("data", "ood")] == ["cifar100", "svhn"]
    # Every test image of this miniature dataset equals a training image.
    assert results["settings"]["flip"] and results["settings"]["data"]["images"] == 80
    assert len(list_ood_sources(Path("home/svhn"))) == 10


def test_sibling_directory_of_a_dataset_is_not_detected_as_that_dataset(tmp_path, monkeypatch):
    write_files(
        tmp_path,
        official.make_cifar(CIFAR100, monkeypatch, 2)
        | official.make_tiny_imagenet()
        | official.make_not_mnist("small"),
    )
    assert detect_dataset(write_image_directory(tmp_path / "photos", ["meta", "s1"])) is None
    assert detect_dataset(tmp_path / "notMNIST_small") is None and tuple(DATASETS) == DATASET_NAMES


def test_tiny_imagenet_is_tested_on_its_validation_images(server, monkeypatch, small_resnet):
    monkeypatch.setattr(TinyImagenet, "md5", server.add_file("tiny-imagenet-200.zip", official.make_tiny_imagenet())[1])
    (domain,) = read_dataset(Path("tiny-imagenet"))
    assert list(domain.train) == ["n01", "n02", "n03", "n04"] and len(domain.train["n01"]) == 3
    assert [path.name for path in domain.test["n03"]] == ["val_0.JPEG"]
    settings = run_train_command("--method=mas", "--data=home/tinyimagenet/tiny-imagenet-200", "--experiences=2")[
        "settings"
    ]
    assert settings["strategy_settings"] == {"strength": 0.005} and settings["data"]["images"] == 16


def test_core50_has_eight_stages_and_one_test_set(server, backbone):
    core50_data.data[0] = ("", *server.add_file("core50_128x128.zip", official.make_core50()))
    *stages, test = read_dataset(Path("core50"))
    assert [stage.train["o1"][0].parts[-3] for stage in stages] == ["s1", "s2", "s4", "s5", "s6", "s8", "s9", "s11"]
    assert {path.parts[-3] for path in test.test["o10"]} == {"s3", "s7", "s10"}
    assert resolve_run(RunConfig(method="esn", data=Path("core50"))).config.epochs == 10
    results = run_train_command("--method=esn", "--data=home/core50/core50_128x128", "--backbone", backbone)
    assert np.shape(results["accuracy_matrix"]) == (8, 1) and results["final_forgetting"] is None
    assert results["stage_classes"] == [["o1", "o2", "o10"]] * 8


def test_gtsrb_is_selected_as_ood_data_by_name():
    write_files(
        Path("home/gtsrb/gtsrb/GTSRB/Training"),
        {f"0000{n}/0.ppm": official.encode_image("x", n, "PPM") for n in range(3)},
    )
    assert [path.suffix for path in list_ood_sources(Path("gtsrb"))] == [".ppm"] * 3


@pytest.fixture
def domainnet_sources(server):
    """Serve six classes per domain, except for painting, which has four."""
    for domain in domainnet.DOMAINS:
        images, lists = official.make_domainnet(domain, "abcd" if domain == "painting" else "abcdef")
        url_prefix = "groundtruth/" if domain in ("clipart", "painting") else ""
        server.add_file(f"{url_prefix}{domain}.zip", images)
        for split, content in lists.items():
            server.add_file(f"domainnet/txt/{domain}_{split}.txt", content)


def test_split_domainnet_follows_the_authors_lists(server, domainnet_sources, monkeypatch):
    monkeypatch.setattr(domainnet, "CLASS_COUNT", 20)
    class_directories = ["sketch/e", "sketch/a", "clipart/f", "clipart/b"]
    for split, stem in (("train", "0"), ("test", "test")):
        lines = [f"{name}/{stem}.jpg {label}\n" for label, name in enumerate(class_directories)]
        monkeypatch.setitem(
            domainnet.AUTHORS_LISTS_MD5, split, server.add_file(f"{split}.txt", "".join(lines[::-1]).encode())[1]
        )
    benchmark = SplitDomainNet()
    assert benchmark.class_names == ["e", "a", "f", "b"]
    assert [list(experience.dataset.targets) for experience in benchmark.test_stream] == [[0, 1], [2, 3]]
    assert benchmark.train_stream[1].dataset[0][0].shape == (3, 224, 224)
    assert list_names_without_locks(Path("home/split-domainnet")) == ["clipart", "sketch", "split_domainnet"]
    assert detect_dataset(Path("home/split-domainnet")) == "split-domainnet"
    with pytest.raises(ValueError, match="requires a seed"):
        SplitDomainNet(5)


def test_seed_samples_the_largest_classes_with_one_domain_per_stage(domainnet_sources, monkeypatch):
    monkeypatch.setattr(domainnet, "CLASS_COUNT", 4)

    def sample_stages(seed):
        splits = domainnet._sample_splits(Path("root"), 2, seed)
        return tuple(frozenset(path.parts[1:3] for _, path in split.labeled_sources) for split in splits)

    samples = [sample_stages(seed) for seed in range(8)]
    assert samples[0] == sample_stages(0) and len(set(samples)) > 4
    for stages in samples:
        assert sorted(name for stage in stages for _, name in stage) == ["c", "d", "e", "f"]
        assert [len({domain for domain, _ in stage}) for stage in stages] == [1, 1]
    assert SplitDomainNet(2, seed=0, dataset_root="root").n_classes == 4
