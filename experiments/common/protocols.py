"""The papers' protocols as `Run` objects. Runs with the same name are identical, and share their result files."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from avalanche_esn_muc import ESN
from avalanche_esn_muc.registry import get_method
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.runner import run_training
from experiments.common.authors_recipe import use_authors_details

type Result = dict[str, Any]
"""The content of a result file."""
type Executor = Callable[[RunConfig, Path, Path], Result]
"""Takes a config, the run directory and the cache directory."""

SIZES = ("full", "short", "brief")
"""From largest to smallest."""
BRIEF_FRACTION = 0.3
"""Fraction of the papers' 500 training images per class, and of the exemplars, that the brief size uses."""

TINY_VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
FASHION_MNIST = "fashion-mnist"
AUTHORS_PREPROCESSING = {
    "size": [224, 224],
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "crop": "resized",
    "resize": 256,
}
MUC_METHOD_LABELS = {"mas": "MAS", "muc-mas": "MUC-MAS", "lwf": "LwF", "muc-lwf": "MUC-LwF"}
MUC_DATASETS = ("cifar100", "tiny-imagenet")
PER_CLASS_KEYS = ("per_class_accuracy", "confusion_counts", "test_markers")
"""The keys of results.json that no table uses. They would multiply the size of a result file."""


def train_run(config: RunConfig, run_directory: Path, cache_directory: Path) -> Result:
    uses_backbone = config.method_spec.uses_backbone
    # A CUDA device encodes images faster than a disk can store their tokens.
    uses_cache = not (uses_backbone and torch.cuda.is_available())
    result = run_training(
        config,
        run_directory,
        cache_directory=cache_directory if uses_cache else None,
        # MUC's models are small, and its figures analyze the model after each task.
        save_stage_models=not uses_backbone,
    )
    return {key: value for key, value in result.items() if key not in PER_CLASS_KEYS}


def train_authors_run(config: RunConfig, run_directory: Path, cache_directory: Path) -> Result:
    with use_authors_details(config.epochs or ESN.EPOCHS):
        return train_run(config, run_directory, cache_directory)


@dataclass(frozen=True)
class Run:
    """A named configuration, executed once per size and seed."""

    name: str
    fields: dict[str, Any]
    """The `RunConfig` fields at the full size, without the seed. `data` and `ood` are dataset names."""
    short_fields: dict[str, Any] = field(default_factory=dict)
    """The fields that differ at the short size."""
    execute: Executor = train_run
    base_name: str | None = None
    """The name of the run whose directory this run uses, if it analyzes another run."""

    @property
    def directory_name(self) -> str:
        return self.base_name or self.name

    def get_fields(self, size: str) -> dict[str, Any]:
        """Return the `RunConfig` fields at `size`. "brief" is "short" with fewer images and only two stages."""
        if size != "brief":
            return self.fields | (self.short_fields if size == "short" else {})
        fields = {"train_per_class": round(500 * BRIEF_FRACTION), "first_experiences": 2} | self.get_fields("short")
        if "exemplars" in (settings := fields.get("strategy_settings", {})):
            fields["strategy_settings"] = settings | {"exemplars": round(settings["exemplars"] * BRIEF_FRACTION)}
        return fields

    def create_variant(
        self, suffix: str, *, model: dict[str, Any] | None = None, strategy: dict[str, Any] | None = None, **fields: Any
    ) -> Run:
        """Return a copy named `name-suffix`, with additional `model` and `strategy` settings and replaced `fields`."""
        additions = {"model_settings": model, "strategy_settings": strategy}
        fields |= {key: self.fields.get(key, {}) | settings for key, settings in additions.items() if settings}
        return replace(self, name=f"{self.name}-{suffix}", fields=self.fields | fields)


def get_protocol_fields(method: str, dataset: str) -> dict[str, Any]:
    """Return the `RunConfig` fields of the paper's protocol, so that they also apply to a `--data` directory."""
    # A false value is equivalent to an unset field, and the stored settings of existing runs have the latter.
    defaults = {key: value for key, value in get_method(method).get_dataset_defaults(dataset).items() if value}
    return {"method": method, "data": dataset, "paper_protocol": True} | defaults


def create_esn_run(dataset: str = "cifar100") -> Run:
    """Return ESN with the library's defaults."""
    return Run(f"esn-{dataset}", get_protocol_fields("esn", dataset), {"train_per_class": 60, "test_per_class": 20})


def create_authors_esn_run(dataset: str = "cifar100") -> Run:
    """Return ESN with the recipe of the authors' code, which backpropagates through the backbone in every step."""
    color_jitter = {"brightness": 63 / 255} if dataset in ("cifar100", "five-datasets") else {}
    model = {"prompts": 100, "train_prompts": "every", "tokens_per_step": None}
    model["preprocessing"] = AUTHORS_PREPROCESSING | color_jitter
    run = create_esn_run(dataset).create_variant("authors", model=model, strategy={"views": None, "train_mb_size": 128})
    return replace(run, short_fields=run.short_fields | {"backbone": TINY_VIT}, execute=train_authors_run)


def create_joint_esn_run(dataset: str) -> Run:
    """Return ESN's upper bound: all experiences trained as one stage."""
    return create_esn_run(dataset).create_variant("joint", joint=True)


def create_adapter_variant(esn_run: Run) -> Run:
    return esn_run.create_variant("adapters", model={"adapters": True})


def create_plus_variant(esn_run: Run) -> Run:
    return esn_run.create_variant("plus", method="esn-plus")


def create_no_anchor_variant(esn_run: Run) -> Run:
    return esn_run.create_variant("no-anchor", strategy={"anchor_weight": 0})


def create_muc_run(method: str, dataset: str = "cifar100", task_count: int = 5) -> Run:
    """Return a run of `method`, a value of `--method`, with the protocol of the MUC paper."""
    # MUC shuffles the classes of every dataset, including those that the paper does not use.
    fields = get_protocol_fields(method, dataset) | {"experiences": task_count, "shuffle": True}
    if get_method(method).ood_usage == "required":
        fields["ood"] = "svhn"
    return Run(f"{method}-{dataset}-{task_count}", fields, {"epochs": 20})
