"""Small models and datasets that the tests share. Each class is a constant color plus noise."""

import os
import subprocess
import sys
import zlib
from itertools import product
from pathlib import Path

import numpy as np
import timm
import torch
from avalanche.benchmarks import benchmark_from_datasets, class_incremental_benchmark, nc_benchmark, ni_benchmark
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.core import SupervisedPlugin
from PIL import Image
from torch import nn
from torch.utils.data import Dataset

from avalanche_esn_muc import ESN, MUCMAS, ESNModel, ESNPlus, MUCLwF, MUCModel, MUCPlus, Preprocessing
from avalanche_esn_muc.training.metrics import create_silent_evaluator

SIZE = 8
TINY_VIT = {"img_size": SIZE, "patch_size": 4, "embed_dim": 24, "depth": 1, "num_heads": 2}
METHODS = ["esn", "esn-plus", "muc-lwf", "muc-mas", "muc-plus"]


def make_pattern(label):
    colors = [color for color in product((1.0, -1.0, 0.0), repeat=3) if any(color)]
    return torch.tensor(colors[label * 7 % len(colors)])[:, None, None].expand(3, SIZE, SIZE)


class Patterns(Dataset):
    def __init__(self, classes, per_class=12, seed=0, shift=0.0):
        generator = torch.Generator().manual_seed(seed)
        self.targets = [label for label in classes for _ in range(per_class)]
        noise = 0.1 * torch.randn(len(self.targets), 3, SIZE, SIZE, generator=generator)
        self.images = torch.stack([make_pattern(label) for label in self.targets]) + noise + shift

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.images[index], self.targets[index]


def make_benchmark(stages, shifts=None, per_class=12, **transforms):
    """Create a benchmark whose batches have no task labels. `stages` lists the class ids of each experience."""

    def make_datasets(seed):
        pairs = enumerate(zip(stages, shifts or [0] * len(stages), strict=True))
        data = [Patterns(classes, per_class, seed + index, shift) for index, (classes, shift) in pairs]
        return [as_classification_dataset(each, transform_groups=transforms or None) for each in data]

    return benchmark_from_datasets(train=make_datasets(0), test=make_datasets(100))


def make_nc_benchmark(classes=4, stages=2, **options):
    options = {"task_labels": False, "shuffle": False} | options
    return nc_benchmark(Patterns(range(classes)), Patterns(range(classes), seed=1), stages, **options)


def make_class_incremental_benchmark():
    splits = {"train": Patterns(range(4)), "test": Patterns(range(4), seed=1)}
    return class_incremental_benchmark(
        {name: as_classification_dataset(data) for name, data in splits.items()}, num_experiences=2, seed=1
    )


BENCHMARKS = {
    "classic": make_nc_benchmark,
    "shuffled": lambda: make_nc_benchmark(6, 3, fixed_class_order=[1, 5, 0, 2, 4, 3]),
    "task labels": lambda: make_nc_benchmark(task_labels=True),
    "new instances": lambda: ni_benchmark(Patterns(range(3), 24), Patterns(range(3), seed=1), 2, seed=0),
    "class_incremental_benchmark": make_class_incremental_benchmark,
    "unequal and scattered": lambda: make_benchmark([[7, 2, 11], [0, 4]]),
    "domains": lambda: make_benchmark([[0, 1, 2], [0, 1, 2]], shifts=[0, 0.5]),
    "mixed": lambda: make_benchmark([[0, 1], [1, 2, 3], [0, 5]]),
}


def make_tiny_vit(**options):
    return timm.create_model("vit_tiny_patch16_224", num_classes=0, **TINY_VIT | options)


def make_tiny_extractor():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers)


def make_model(method, **options):
    torch.manual_seed(0)
    options = {"precision": "float32"} | options
    if method.startswith("esn"):
        return ESNModel(make_tiny_vit(), **options)
    return MUCModel(make_tiny_extractor(), 16, preprocessing=Preprocessing(size=(SIZE, SIZE)), **options)


def make_ood_images():
    return torch.randn(20, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))


def make_strategy(method, model=None, **options):
    options = {"train_epochs": 2, "evaluator": create_silent_evaluator, "device": "cpu", "seed": 0} | options
    model = model or make_model(method)
    if method == "esn":
        return ESN(model=model, **options)
    if method == "esn-plus":
        return ESNPlus(model=model, **{"random_features": 32} | options)
    options = {"ood_data": make_ood_images(), "side_epochs": 4} | options
    return {"muc-lwf": MUCLwF, "muc-mas": MUCMAS, "muc-plus": MUCPlus}[method](model=model, **options)


def train_strategy(method, benchmark=None, model=None, **options):
    strategy = make_strategy(method, model, **options)
    strategy.train((benchmark or make_nc_benchmark()).train_stream)
    return strategy


def load_images_and_labels(experience):
    items = [experience.dataset.eval()[index] for index in range(len(experience.dataset))]
    return torch.stack([item[0] for item in items]), torch.tensor([int(item[1]) for item in items])


def copy_state(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_identical(actual, expected):
    """Assert that two modules or state dictionaries are bit-identical."""
    actual, expected = (each.state_dict() if isinstance(each, nn.Module) else each for each in (actual, expected))
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


class CallbackPlugin(SupervisedPlugin):
    """A plugin from functions of the strategy: `CallbackPlugin(before_forward=lambda strategy: ...)`."""

    def __init__(self, **callbacks):
        super().__init__()
        for name, callback in callbacks.items():
            setattr(self, name, lambda strategy, callback=callback, **kwargs: callback(strategy))


def make_image(name, index=0):
    """Create a noisy 12x12 image whose color is determined by the class `name`."""
    color = np.random.default_rng(zlib.crc32(name.encode())).integers(30, 226, 3)
    noise = np.random.default_rng([zlib.crc32(name.encode()), index]).integers(-15, 16, (12, 12, 3))
    return Image.fromarray((color + noise).astype(np.uint8))


def write_image_directory(root, classes, splits=(("train", 6), ("test", 2)), first_index=0):
    for offset, (split, count) in enumerate(splits):
        for name in classes:
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                make_image(name, first_index + 100 * offset + index).save(root / split / name / f"{index}.png")
    return root


def start_python(*arguments, **options):
    """Start Python in a new process that can import the tests' modules."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, text=True, **options)


def wait_for_output(process):
    stdout, stderr = process.communicate(timeout=240)
    assert process.returncode == 0, stderr
    return stdout


def write_backbone(directory, seed=0):
    """Save a tiny ViT to `directory`, and return its timm name."""
    torch.manual_seed(seed)
    directory.mkdir(exist_ok=True)
    timm.models._hub.save_for_hf(make_tiny_vit(), directory, model_args=TINY_VIT, safe_serialization=True)
    return f"local-dir:{directory}"
