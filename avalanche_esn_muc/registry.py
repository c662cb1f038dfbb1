"""The registry of methods and model kinds.

The command line, the runner, serialization and the experiments all read it, so a new method is one entry in `METHODS`.
Classes are given as import paths and imported on first use, because `esn-muc --help` must not import torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, cast

if TYPE_CHECKING:
    from avalanche_esn_muc.training.strategy import StagedStrategy

MODEL_KINDS = {
    "esn": "avalanche_esn_muc.esn.model:ESNModel",
    "esn-vpt": "avalanche_esn_muc.esn.branches:ESNVPTModel",
    "esn-der": "avalanche_esn_muc.esn.branches:ESNDERModel",
    "muc": "avalanche_esn_muc.muc.model:MUCModel",
}
"""The import path of each model class, by the `kind` that model.json stores."""


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """Describe how a run creates the model and the strategy of one method."""

    strategy_path: str
    """The strategy class, as `module:name`."""
    model_kind: str
    """The key in `MODEL_KINDS` of the default model."""
    uses_backbone: bool = False
    """Whether the model takes the name of a pretrained backbone, and the strategy a `TokenCache` as `cache`."""
    ood_usage: Literal["required", "optional", "ignored"] = "ignored"
    """Whether the strategy takes out-of-distribution (OOD) images as `ood_data`."""
    model_settings_without_ood: Mapping[str, Any] = field(default_factory=dict)
    """Additional model arguments for a run that uses no OOD images."""
    shares_first_stage: bool = False
    """Whether the first stage's epochs are identical in all methods with this flag, so runs can cache them."""
    accepts_one_class_update: bool = False
    """Whether a run with a parent may train on one class, because a readout compares the classes of all stages."""
    dataset_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The paper's protocol: values of `RunConfig` fields, by dataset name."""

    def load_strategy_class(self) -> type[StagedStrategy]:
        """Import and return the strategy class."""
        return cast("type[StagedStrategy]", resolve_name(self.strategy_path))

    def get_dataset_defaults(self, dataset_name: str | None) -> dict[str, Any]:
        """Return the `RunConfig` fields that the paper sets for `dataset_name`, or an empty dictionary."""
        return dict(self.dataset_defaults.get(dataset_name or "", {}))


_ESN_CLASS_SPLIT = {"experiences": 10, "shuffle": False}
_MUC_CLASS_SPLIT = {"experiences": 10, "shuffle": True}

_ESN = MethodSpec(
    strategy_path="avalanche_esn_muc.esn.strategy:ESN",
    model_kind="esn",
    uses_backbone=True,
    dataset_defaults={
        "cifar100": _ESN_CLASS_SPLIT,
        "tiny-imagenet": _ESN_CLASS_SPLIT,
        "core50": {"epochs": 10},
        "five-datasets": {"epochs": 10},
    },
)
_LWF = MethodSpec(
    strategy_path="avalanche_esn_muc.muc.strategy:MUCLwF",
    model_kind="muc",
    model_settings_without_ood={"side_classifiers": 0},
    shares_first_stage=True,
    dataset_defaults={"cifar100": _MUC_CLASS_SPLIT, "tiny-imagenet": _MUC_CLASS_SPLIT},
)
_MAS = replace(
    _LWF,
    strategy_path="avalanche_esn_muc.muc.strategy:MUCMAS",
    dataset_defaults={
        "cifar100": _MUC_CLASS_SPLIT,
        "tiny-imagenet": _MUC_CLASS_SPLIT | {"strategy_settings": {"strength": 0.005}},
    },
)

METHODS = {
    "esn": _ESN,
    "esn-plus": replace(_ESN, strategy_path="avalanche_esn_muc.esn.plus:ESNPlus", accepts_one_class_update=True),
    "muc-lwf": replace(_LWF, ood_usage="required"),
    "muc-mas": replace(_MAS, ood_usage="required"),
    "muc-plus": replace(
        _LWF,
        strategy_path="avalanche_esn_muc.muc.strategy:MUCPlus",
        ood_usage="optional",
        accepts_one_class_update=True,
    ),
    "lwf": _LWF,
    "mas": _MAS,
}
"""Every method, by the name that `--method` takes. "lwf" and "mas" are MUC without side classifiers."""


def get_method(name: str) -> MethodSpec:
    """Return the entry of `METHODS` for `name`.

    Raises:
        ValueError: If no method has that name.
    """
    if name not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, got {name!r}")
    return METHODS[name]


def load_model_class(kind: str) -> Any:
    """Import and return the model class of `kind`.

    Raises:
        ValueError: If `kind` is not a key of `MODEL_KINDS`.
    """
    if kind not in MODEL_KINDS:
        raise ValueError(f"the model kind must be one of {', '.join(MODEL_KINDS)}, got {kind!r}")
    return resolve_name(MODEL_KINDS[kind])


def get_model_kind(model: object) -> str:
    """Return the key in `MODEL_KINDS` of the class of `model`, or of its nearest registered base class.

    Raises:
        TypeError: If `model` is an instance of no registered class.
    """
    kinds = {load_model_class(kind): kind for kind in MODEL_KINDS}
    for model_class in type(model).__mro__:
        if model_class in kinds:
            return kinds[model_class]
    class_names = ", ".join(model_class.__name__ for model_class in kinds)
    raise TypeError(f"model must be an instance of one of {class_names}, got {type(model).__name__}")
