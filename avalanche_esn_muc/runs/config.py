"""The config of a run. This module does not import torch, so the command line validates arguments without delay."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from avalanche_esn_muc.registry import MethodSpec, get_method
from avalanche_esn_muc.utils.files import check_directory

DATASET_NAMES = ("cifar100", "tiny-imagenet", "core50", "five-datasets", "split-domainnet")
OOD_DATASET_NAMES = ("svhn", "gtsrb")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Hold every setting that determines the result of a run.

    A field that is None takes the parent run's value, the paper's value for a named dataset, or its default.
    """

    method: str
    """A key of `registry.METHODS`."""
    data: Path
    """A directory in a layout of `SplitImageFolder`, one of `DATASET_NAMES`, or a directory with such a dataset."""
    experiences: int | None = None
    """The number of experiences. Default: 1, one per domain, or the paper's. Not inherited from the parent run."""
    domains: bool | None = None
    """Whether the subdirectories of `data` are domains. Default: detected from the layout."""
    shuffle: bool | None = None
    """Whether to shuffle the class order with `seed`. Default: only for MUC on CIFAR-100 and Tiny ImageNet."""
    first_experiences: int | None = None
    """If given, train on only this many experiences."""
    joint: bool | None = None
    """Whether to train on all experiences as one stage, which gives the upper bound."""
    epochs: int | None = None
    """The number of epochs per stage. Default: the strategy's."""
    seed: int | None = None
    """The seed of training and of the class order. Default: 0."""
    split_seed: int | None = None
    """The seed of the automatic test split. Default: the parent's, so that no image changes sides, or else `seed`."""
    paper_protocol: bool = False
    """Whether to treat `data` as a published dataset, as a named dataset always is.

    Training images are then mirrored by default, test images are kept even if they duplicate a training image, and an
    automatic test split has exactly 20% of each class.
    """
    flip: bool | None = None
    """Whether training mirrors half of the images horizontally. Default: the value of `paper_protocol`."""
    intensity_range: tuple[float, float] | None = None
    """The model's `Preprocessing.intensity_range`. Default: the parent's, or the range of the training images."""
    exact_class_names: bool = False
    """Whether to accept class names that differ only in case or spacing as separate classes."""
    backbone: str | None = None
    """The timm name of ESN's pretrained network. Default: the paper's ViT."""
    image_size: int | None = None
    """The side of the model's square input, in pixels. Default: that of the backbone, or 32 without a backbone."""
    ood: Path | None = None
    """Out-of-distribution images for MUC's side classifiers: a directory, or one of `OOD_DATASET_NAMES`."""
    precision: str | None = None
    """One of "auto" (the default), "float32" and "bfloat16"."""
    parent_run_directory: Path | None = None
    """A finished run whose model this run continues to train."""
    train_per_class: int | None = None
    """If given, use only this many training images per class."""
    test_per_class: int | None = None
    """If given, use only this many test images per class."""
    validation: bool = False
    """Whether to evaluate on a held-out 20% of the training images, without reading any test image."""
    model_settings: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the model, as JSON values. The key "kind" selects an entry of `registry.MODEL_KINDS`."""
    strategy_settings: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the strategy, as JSON values."""

    def __post_init__(self) -> None:
        method_spec = get_method(self.method)
        for name in ("experiences", "first_experiences", "epochs", "image_size", "train_per_class", "test_per_class"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise ValueError(f"{name} must be at least 1, got {count}")
        if not method_spec.uses_backbone and (self.backbone is not None or "adapters" in self.model_settings):
            raise ValueError(f"method {self.method} trains from scratch, so it takes no backbone or adapters")
        if method_spec.ood_usage == "required" and self.ood is None:
            raise ValueError(
                f"method {self.method} requires --ood: {', '.join(OOD_DATASET_NAMES)}, "
                "or a directory of images that belong to none of the classes"
            )
        for role, path, names in (
            ("data", self.data, DATASET_NAMES),
            ("OOD", self.ood, OOD_DATASET_NAMES),
            ("parent run", self.parent_run_directory, ()),
        ):
            if path is not None:
                check_directory(path, role, names)

    @property
    def method_spec(self) -> MethodSpec:
        """The registry entry of `method`."""
        return get_method(self.method)

    @property
    def uses_ood(self) -> bool:
        """Whether the run trains on the images of `ood`."""
        return self.ood is not None and self.method_spec.ood_usage != "ignored"
