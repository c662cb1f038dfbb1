"""Runs of the Plus strategies that leave every fifth class out of training, to measure their readouts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from avalanche_esn_muc import TokenCache
from avalanche_esn_muc.benchmarks.image_folder import create_benchmark
from avalanche_esn_muc.benchmarks.splits import ImagesByClass, TrainTestSplit, merge_classes
from avalanche_esn_muc.models.heads import scatter_logits
from avalanche_esn_muc.models.readout import Readout
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.environment import describe_hardware, get_versions
from avalanche_esn_muc.runs.factories import create_model, create_strategy
from avalanche_esn_muc.runs.resolution import resolve_run
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from avalanche_esn_muc.utils.rng import fork_seeded_rng
from experiments.common.analysis import iterate_features
from experiments.common.pacs import DOMAIN_STREAM
from experiments.common.protocols import TINY_VIT, Result, Run, create_esn_run, create_muc_run, create_plus_variant

UNKNOWN_CLASS_STRIDE = 5
SUBSET_FIELDS = {"train_per_class": 50, "test_per_class": 40}
DATASETS = {"CIFAR-100": "cifar100", "PACS": DOMAIN_STREAM, "5-Datasets": "five-datasets"}


def create_open_set_run(method: str, dataset: str) -> Run:
    """Return a run of `method`, "esn-plus" or "muc-plus", whose short size takes a few minutes on one CPU core."""
    if method == "esn-plus":
        run, short_fields = create_plus_variant(create_esn_run(dataset)), {"backbone": TINY_VIT, "image_size": 112}
    else:
        run, short_fields = create_muc_run(method, dataset, 10), {"epochs": 5}
        run = replace(run, name=f"{method}-{dataset}", fields=run.fields | {"shuffle": None})
    if dataset == "cifar100":
        short_fields["first_experiences"] = 5
    else:
        run = replace(run, fields=run.fields | {"experiences": None})
    return replace(run, short_fields=short_fields | SUBSET_FIELDS)


class Outputs(NamedTuple):
    """The result of `model.forward_features` for a set of images, the heads' logits and the labels."""

    features: Tensor
    head_logits: Tensor
    labels: Tensor


class OpenSetRun:
    """A model, its strategy, and the images of the known and the unknown classes.

    Attributes:
        stages: The training images of each experience, without the unknown classes.
    """

    def __init__(self, config: RunConfig, cache_directory: Path) -> None:
        self.resolved_run, self.cache_directory = resolve_run(config), cache_directory
        splits = self.resolved_run.splits
        class_names = list(merge_classes(split.train for split in splits))
        unknown_names = class_names[::UNKNOWN_CLASS_STRIDE]
        self.known_names = [name for name in class_names if name not in unknown_names]
        self.stages = [_select_classes(split.train, self.known_names) for split in splits if split.train]
        # A domain that is never trained on would mix unknown domains with unknown classes.
        test_images = merge_classes(split.test for split in splits if split.train)
        self.known_images = _select_classes(test_images, self.known_names)
        self.unknown_images = _select_classes(test_images, unknown_names)
        last_split = splits[len(self.stages) - 1]
        self.last_known_images = _select_classes(last_split.test, self.known_names)
        self.reset()

    def reset(self) -> None:
        """Create an untrained model and its strategy."""
        with fork_seeded_rng(self.resolved_run.seed, "model"):
            self.model: Any = create_model(self.resolved_run)
        options = {"evaluator": create_silent_evaluator, "device": "cpu"}
        self.strategy = create_strategy(self.resolved_run, self.model, TokenCache(self.cache_directory), **options)

    def train(self, stages: Sequence[ImagesByClass]) -> None:
        """Train on each element of `stages` as one experience."""
        self.strategy.train(self._create_stream(stages))
        self.model.eval()

    @torch.no_grad()
    def compute_outputs(self, images: ImagesByClass) -> Outputs:
        """Apply the trained model to `images`."""
        dataset: AvalancheDataset = self._create_stream([images])[0].dataset.eval()
        batches = [
            (features, self.model.forward_head(features).logits, labels)
            for features, labels in iterate_features(self.model, dataset, self.cache_directory)
        ]
        return Outputs(*map(torch.cat, zip(*batches, strict=True)))

    def compute_scores(self, readout: Readout, outputs: Outputs, head_factor: float = 1) -> Tensor:
        """Compute the scores of the model with `readout`, and with the heads' logits multiplied by `head_factor`."""
        heads = self.model.stages
        scores = readout.combine_scores(outputs.features, heads, head_factor * outputs.head_logits)
        return scatter_logits(scores, heads, self.model.num_classes)

    def compute_accuracies(self, readout: Readout, outputs: Outputs) -> dict[str, float]:
        """Compute the accuracy with `readout`, with and without the heads' logits."""
        return {
            key: float((self.compute_scores(readout, outputs, factor).argmax(dim=1) == outputs.labels).float().mean())
            for key, factor in (("accuracy", 1), ("readout_accuracy", 0))
        }

    def describe(self) -> Result:
        """Return the entries of a result file that state how it was measured."""
        hardware = describe_hardware(self.strategy.device, self.model.precision)
        return {"settings": self.resolved_run.settings, "versions": get_versions(), "hardware": hardware}

    def _create_stream(self, stages: Sequence[ImagesByClass]) -> Any:
        splits = [TrainTestSplit(images, images) for images in stages]
        return create_benchmark(
            splits, self.known_names, self.model.train_transform, self.model.eval_transform
        ).train_stream


def _select_classes(images: ImagesByClass, class_names: Sequence[str]) -> ImagesByClass:
    return {name: sources for name, sources in images.items() if name in class_names}
