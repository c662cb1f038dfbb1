"""Saving and loading a model as a directory with one JSON file and one safetensors file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_esn_muc.data.preprocessing import Preprocessing
from avalanche_esn_muc.esn.model import ESNModel
from avalanche_esn_muc.esn.voting import VotingModel
from avalanche_esn_muc.models.backbones import get_fixed_input_size
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.muc.model import MUCModel
from avalanche_esn_muc.registry import get_model_kind, load_model_class
from avalanche_esn_muc.serialization.architectures import build_network, describe_network
from avalanche_esn_muc.serialization.migrations import (
    FINISHED_RUN_FILENAMES,
    FORMAT_VERSION,
    POOLED_TOKEN_KEY,
    complete_class_names,
    migrate_config,
)
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.files import read_json, write_json
from avalanche_esn_muc.utils.hashing import hash_tensors, hash_weights
from avalanche_esn_muc.utils.rng import fork_seeded_rng
from avalanche_esn_muc.utils.tensor_files import compute_checksum, read_tensors, write_tensors

CONFIG_FILENAME = "model.json"
_CHECKSUM_LENGTH = 16
_WEIGHTS_PATTERN = f"weights-{'[0-9a-f]' * _CHECKSUM_LENGTH}.safetensors"


def save_model(model: StagedModel[Any], folder: str | PathLike[str]) -> None:
    """Write `model` with its class names and preprocessing, atomically replacing any model in the directory.

    A backbone that was loaded by name is stored as its name and fingerprint. Under `torchrun`, only rank 0 writes.

    Args:
        model: An instance of a class in `registry.MODEL_KINDS`.
        folder: The model directory, which is created if it is missing.

    Raises:
        TypeError: If the class of `model` is not registered.
        ValueError: If `model.class_names` lacks a learned class, or the directory contains another program's
            model.json or a finished run with other weights. Nothing is written.
    """
    kind = get_model_kind(model)
    check_class_names(model)
    if not distributed.is_main():
        return
    model_directory, state = Path(folder).expanduser(), get_state_to_save(model)
    # The file name depends on the content, so a previous model stays loadable until model.json is replaced.
    weights_path = model_directory / f"weights-{compute_checksum(state)[:_CHECKSUM_LENGTH]}.safetensors"
    _check_replaceable(model_directory, weights_path.name)
    network_description, settings = _describe_model(model)
    model_config = {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "network": network_description,
        "image_size": _get_backbone_image_size(model),
        "settings": settings,
        "precision": model.precision,
        "preprocessing": model.preprocessing.to_json(),
        "class_names": list(model.class_names),
        "class_name_count": len(model.class_names),
        "weights": weights_path.name,
    }
    write_tensors(weights_path, state)
    write_json(model_directory / CONFIG_FILENAME, model_config)
    for path in list(model_directory.glob(_WEIGHTS_PATTERN)):
        if path != weights_path:
            path.unlink()


def load_model(folder: str | PathLike[str], network: nn.Module | None = None) -> StagedModel[Any]:
    """Load a saved model or the model of a finished run, without advancing any global random number generator.

    Args:
        folder: The model directory or run directory.
        network: A new instance of the extractor or backbone. Required if timm cannot build it, because a saved model
            contains no code.

    Returns:
        The model, on the CPU and in eval mode.

    Raises:
        FileNotFoundError: If the directory contains no model.
        ValueError: If a file is corrupt or of a newer format, `network` is required but missing, the pretrained
            weights are unavailable or differ from those used in training, or `class_names` does not match the weights.
    """
    config_path = Path(folder).expanduser() / CONFIG_FILENAME
    if not config_path.is_file():
        raise FileNotFoundError(f"{folder} contains no saved model or finished run (it has no {CONFIG_FILENAME})")
    model_config = read_json(config_path, FORMAT_VERSION)
    with _reraise_as_corrupt(config_path, KeyError, TypeError, ValueError):
        is_format_1, model_config = model_config["format_version"] == 1, migrate_config(model_config)
        weights_path = config_path.with_name(model_config["weights"])
        model_class = load_model_class(model_config["kind"])
        class_names, preprocessing = model_config["class_names"], Preprocessing.from_json(model_config["preprocessing"])
        # The weights do not reveal an inserted name, nor a deleted one if the model has names for later stages.
        if class_names and (name_count := model_config["class_name_count"]) not in (0, len(class_names)):
            raise ValueError(f"class_names has {len(class_names)} names, but was saved with {name_count}")
    state, _ = read_tensors(weights_path)
    # Creating the layers draws initial weights, all of which the saved state overwrites.
    with fork_seeded_rng("load_model"):
        with _reraise_as_corrupt(config_path, KeyError, TypeError):
            model = _build_model(model_class, model_config, network)
        model.class_names, model.preprocessing = class_names, preprocessing
        load_saved_state(model, state)
    if is_format_1:
        model.class_names = complete_class_names(class_names, model.num_classes, config_path)
    check_class_names(model, f"class_names in {config_path}")
    model.eval()
    return model


def check_class_names(model: StagedModel[Any], source: str = "model.class_names") -> None:
    """Raise `ValueError` unless `model.class_names` is empty or has a name for each class id. `source` is its origin.

    Further names are valid, because they can belong to the classes of later stages.
    """
    if isinstance(model.class_names, str | dict):
        raise ValueError(f"{source} must be a list of names by class id, got {model.class_names!r}")
    if 0 < len(model.class_names) < model.num_classes:
        raise ValueError(
            f"{source} has {len(model.class_names)} names, but the weights have class ids up to "
            f"{model.num_classes - 1}; give {model.num_classes} names in the order of the class ids, or none"
        )


def get_state_to_save(model: StagedModel[Any]) -> dict[str, Tensor]:
    """Return the `state_dict` of `model`, without the backbone if timm can load the same weights by name."""
    excluded_state = _get_backbone_state(model) if _has_pretrained_weights(model) else {}
    state = {name: value for name, value in model.state_dict().items() if name not in excluded_state}
    if isinstance(model, ESNModel) and model.encoder.use_pooled_token:
        state[POOLED_TOKEN_KEY] = torch.tensor(True)
    return state


def load_saved_state(model: StagedModel[Any], state: dict[str, Tensor]) -> None:
    """Load the result of `get_state_to_save` into `model`."""
    state = _get_backbone_state(model) | state
    if isinstance(model, ESNModel):
        model.encoder.use_pooled_token = bool(state.pop(POOLED_TOKEN_KEY, False))
    model.load_state_dict(state)


def _check_replaceable(model_directory: Path, weights_filename: str) -> None:
    """Raise `ValueError` if saving would destroy a foreign file, or separate a run's results from their weights."""
    config_path = model_directory / CONFIG_FILENAME
    if not config_path.exists():
        return
    try:
        saved_weights_filename = json.loads(config_path.read_bytes())["weights"]
        is_saved_model = fnmatch(saved_weights_filename, _WEIGHTS_PATTERN)
    except ValueError, KeyError, TypeError:
        is_saved_model = False
    if not is_saved_model:
        raise ValueError(f"{config_path} exists and was not written by save_model; choose another directory")
    # A newer format may hold data that this version would drop.
    read_json(config_path, FORMAT_VERSION)
    is_finished_run = all((model_directory / filename).is_file() for filename in FINISHED_RUN_FILENAMES)
    if is_finished_run and saved_weights_filename != weights_filename:
        raise ValueError(
            f"{model_directory} is a finished run, whose results.json describes other weights; choose another directory"
        )


@contextmanager
def _reraise_as_corrupt(config_path: Path, *error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        raise ValueError(f"{config_path} is corrupt ({error!r})") from error


def _get_backbone_state(model: StagedModel[Any]) -> dict[str, Tensor]:
    return dict(model.pretrained.state_dict(prefix=f"{model.PRETRAINED}.")) if isinstance(model, VotingModel) else {}


def _has_pretrained_weights(model: StagedModel[Any]) -> bool:
    """Return whether the backbone was loaded by name and has not been modified since."""
    weights_id = model.checkpoint if isinstance(model, VotingModel) else None
    return weights_id is not None and weights_id.resized_fingerprint == hash_tensors(
        *_get_backbone_state(model).values()
    )


def _get_backbone_image_size(model: StagedModel[Any]) -> tuple[int, int] | None:
    """Return the size to which the backbone is adapted. Format 1 allowed `preprocessing.size` to differ from it."""
    if not isinstance(model, VotingModel):
        return None
    return get_fixed_input_size(model.pretrained) or model.preprocessing.size


def _describe_model(model: Any) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Return the `network` and `settings` entries of model.json."""
    if isinstance(model, MUCModel):
        settings = {"feature_dim": model.feature_dim, "side_classifiers": model.side_classifiers}
        return {"default": "resnet32"} if model.has_default_extractor else describe_network(model.extractor), settings
    if _has_pretrained_weights(model):
        return {"pretrained": model.checkpoint.name, "fingerprint": model.checkpoint.fingerprint}, model.settings
    return describe_network(model.pretrained), model.settings


def _build_model(model_class: Any, model_config: dict[str, Any], network: nn.Module | None) -> StagedModel[Any]:
    description = model_config["network"] or {}
    if network is None and not description:
        raise ValueError(
            "the model has a custom network, so a new instance of it is required: load_model(folder, network=MyNet())"
        )
    if network is None and "architecture" in description:
        network = build_network(description)
    size_argument = {"image_size": model_config["image_size"]} if model_config["image_size"] else {}
    # The first argument of every model class is a network, the timm name of one, or None for the default.
    model = model_class(
        description.get("pretrained") if network is None else network,
        **model_config["settings"],
        **size_argument,
        precision=model_config["precision"],
    )
    if "fingerprint" in description:
        fingerprint = model.checkpoint.fingerprint if network is None else hash_weights(network)
        if fingerprint != description["fingerprint"]:
            name = description["pretrained"]
            raise ValueError(f"the weights of {name} differ from those that the model was trained on")
    staged_model: StagedModel[Any] = model
    return staged_model
