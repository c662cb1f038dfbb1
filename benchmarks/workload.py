"""Inputs and timers of the speed measurements."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import torch

from avalanche_esn_muc.data.images import find_images, list_directory
from avalanche_esn_muc.models.backbones import PAPER_BACKBONE

type Metrics = dict[str, float]
"""Duration in seconds, keyed by implementation. A measurement may add other metrics."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The dataset, directories and backbones of a measurement."""

    data_directory: Path
    """CIFAR-100 as {train,test}/<class>/<image>."""
    temporary_directory: Path
    cache_directory: Path
    """Token cache of the warm-cache measurement."""
    backbone: str = PAPER_BACKBONE
    small_backbone: str = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    is_smoke_test: bool = False
    """Minimize every count, to check that the measurements run."""

    def scale_count(self, full_count: int, smoke_count: int = 2) -> int:
        """Return `smoke_count` in a smoke test, otherwise `full_count`."""
        return smoke_count if self.is_smoke_test else full_count

    def create_directory(self) -> Path:
        """Create an empty directory in `temporary_directory`."""
        return Path(mkdtemp(dir=self.temporary_directory))

    def create_subset(self, class_count: int, train_per_class: int, test_per_class: int) -> Path:
        """Copy the first images of the first `class_count` classes to a new directory."""
        root = self.create_directory()
        for split, image_count in (("train", train_per_class), ("test", test_per_class)):
            for class_directory in list_directory(self.data_directory / split)[0][:class_count]:
                (destination := root / split / class_directory.name).mkdir(parents=True)
                for image_path in find_images(class_directory)[:image_count]:
                    shutil.copy(image_path, destination)
        return root


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of `function`, including accelerator synchronization."""
    start_time = time.perf_counter()
    function()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start_time


def measure_interleaved(implementations: dict[str, Callable[[], object]], round_count: int) -> Metrics:
    """Return each implementation's minimum duration, which excludes warm-up if `round_count` exceeds 1."""
    rounds = [
        {name: measure_seconds(function) for name, function in implementations.items()} for _ in range(round_count)
    ]
    return {name: min(durations[name] for durations in rounds) for name in implementations}
