"""The format version of saved models, and the conversion of earlier versions to it."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from avalanche_esn_muc.utils.files import read_json

FORMAT_VERSION = 2
FINISHED_RUN_FILENAMES = ("settings.json", "results.json")

POOLED_TOKEN_KEY = "encoder.use_pooled_token"
"""The tensor that marks an `ESNModel` whose token 0 is the backbone's pooled feature.

Format 1 has no such tensor, so its ViTs without a class token keep the tokens on which their heads were trained. The
marker is a tensor because the checkpoints of an unfinished run have no model.json.
"""


def migrate_config(model_config: dict[str, Any]) -> dict[str, Any]:
    """Convert the contents of a model.json of any supported version to `FORMAT_VERSION`."""
    for version in range(model_config["format_version"], FORMAT_VERSION):
        model_config = _MIGRATIONS[version](model_config) | {"format_version": version + 1}
    return model_config


def complete_class_names(class_names: list[str], class_count: int, config_path: Path) -> list[str]:
    """Name each class that a model of format 1 has no name for by its id, as version 0.1.0 printed it.

    That version saved a model that had learned further classes after `class_names` was set. Appending to such a list
    would give a new name to one of those classes.

    Args:
        class_names: The stored names.
        class_count: The highest learned class id plus one.
        config_path: The model.json that `class_names` is from.

    Raises:
        ValueError: If the results.json of the same run shows that a name was deleted, which shifts the later names.
    """
    if not 0 < len(class_names) < class_count:
        return class_names
    description = f"class_names in {config_path} has {len(class_names)} names for {class_count} class ids"
    if all(config_path.with_name(filename).is_file() for filename in FINISHED_RUN_FILENAMES):
        stage_classes = read_json(config_path.with_name("results.json"), FORMAT_VERSION)["stage_classes"]
        if len(class_names) < len(run_names := {name for names in stage_classes for name in names}):
            raise ValueError(f"{description}; restore the deleted names {sorted(run_names - set(class_names))}")
    warnings.warn(
        f"{description}. They are read as the names of ids 0 to {len(class_names) - 1}, which is wrong if a name was "
        "deleted from the file. The other classes are named by their ids.",
        stacklevel=1,
    )
    unnamed_ids = range(len(class_names), class_count)
    return class_names + [f"class {index}" if str(index) in class_names else str(index) for index in unnamed_ids]


def _migrate_format_1(model_config: dict[str, Any]) -> dict[str, Any]:
    network = model_config["network"]
    if network and "architecture" in network:
        arguments = {name: value for name, value in network.items() if name != "architecture"}
        network = {"architecture": network["architecture"], "arguments": arguments}
    # A backbone always had the resolution of its checkpoint or description, whatever `preprocessing` said.
    return model_config | {"network": network, "image_size": None, "class_name_count": len(model_config["class_names"])}


_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _migrate_format_1}
"""The conversion from each version to the next."""
