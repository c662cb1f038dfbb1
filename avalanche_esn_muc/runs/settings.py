"""The stored form of a `RunConfig`: the `settings` object of settings.json and results.json.

Every key is written out here, so renaming a field of `RunConfig` cannot change the file format.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from avalanche_esn_muc.benchmarks.named import get_dataset_name
from avalanche_esn_muc.benchmarks.splits import ImagesByClass, TrainTestSplit
from avalanche_esn_muc.data.images import DatasetItemRef, ImageSource, get_normalized_name
from avalanche_esn_muc.data.inspection import ImageInfos
from avalanche_esn_muc.data.intensity import IntensityRange
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.serialization.saved_models import CONFIG_FILENAME
from avalanche_esn_muc.utils.hashing import hash_tensors


def serialize_config(
    config: RunConfig,
    splits: Sequence[TrainTestSplit],
    ood_sources: Sequence[ImageSource],
    infos: ImageInfos,
    intensity_range: IntensityRange,
) -> dict[str, Any]:
    """Convert a resolved config to JSON values.

    A directory is stored as its name and a fingerprint of its contents, so it can move while a run is unfinished.

    Args:
        config: A config whose defaults are filled in.
        splits: The images of each experience.
        ood_sources: The out-of-distribution images that the run uses, if any.
        infos: The content of the image files.
        intensity_range: The resolved value of `config.intensity_range`.
    """
    image_groups = [images_by_class for split in splits for images_by_class in (split.train, split.test)]
    return {
        "method": config.method,
        "data": _describe_images(config.data, image_groups, infos),
        "experiences": sum(bool(split.train) for split in splits),
        "domains": config.domains,
        "shuffle": config.shuffle,
        "first_experiences": config.first_experiences,
        "joint": config.joint,
        "epochs": config.epochs,
        "seed": config.seed,
        "split_seed": config.split_seed,
        "paper_protocol": config.paper_protocol,
        "flip": config.flip,
        "intensity_range": list(intensity_range) if isinstance(intensity_range, tuple) else intensity_range,
        "exact_class_names": config.exact_class_names,
        "backbone": config.backbone,
        "image_size": config.image_size,
        "ood": _describe_images(config.ood, [{"": list(ood_sources)}], infos) if config.ood and ood_sources else None,
        "precision": config.precision,
        "parent": describe_parent_run(config.parent_run_directory) if config.parent_run_directory else None,
        "train_per_class": config.train_per_class,
        "test_per_class": config.test_per_class,
        "validation": config.validation,
        "model_settings": dict(config.model_settings),
        "strategy_settings": dict(config.strategy_settings),
    }


def get_inherited_fields(parent_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `RunConfig` fields that a run inherits, by field name, from the stored settings of its parent."""
    return {
        "method": parent_settings["method"],
        "epochs": parent_settings["epochs"],
        "seed": parent_settings["seed"],
        "split_seed": parent_settings.get("split_seed"),
        # Mirroring is inherited only where the user asked for it, which format 1 and a paper's protocol do not imply.
        "flip": parent_settings.get("flip", False) and not parent_settings["paper_protocol"],
        "backbone": parent_settings["backbone"],
        "image_size": parent_settings.get("image_size"),
        "precision": parent_settings["precision"],
        "model_settings": parent_settings["model_settings"],
        "strategy_settings": parent_settings["strategy_settings"],
    }


def get_intensity_range(settings: Mapping[str, Any]) -> IntensityRange:
    """Return the intensity range of a run from its stored settings."""
    stored_range = settings.get("intensity_range", "unchecked")
    return (stored_range[0], stored_range[1]) if isinstance(stored_range, list) else stored_range


def _describe_images(data: Path, image_groups: Sequence[ImagesByClass], infos: ImageInfos) -> dict[str, Any]:
    # torchvision verifies the checksums of the datasets that a `DatasetItemRef` refers to.
    listing = [
        (group_index, class_name, source.item_index if isinstance(source, DatasetItemRef) else infos[source].digest)
        for group_index, images_by_class in enumerate(image_groups)
        for class_name, sources in images_by_class.items()
        for source in sources
    ]
    return {"name": get_dataset_name(data), "images": len(listing), "fingerprint": hash_tensors(context=ascii(listing))}


def describe_parent_run(run_directory: Path) -> dict[str, Any]:
    """Return the name and the fingerprint by which a run refers to its parent in `run_directory`."""
    # The model's config names its weights file by checksum, so it identifies the weights too.
    fingerprint = hash_tensors(context=(run_directory / CONFIG_FILENAME).read_text())
    return {"name": get_normalized_name(run_directory.resolve()), "fingerprint": fingerprint}
