"""The smoke size: a few synthetic 8x8 images and a randomly initialized network, to check that a script works."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import timm
from PIL import Image
from safetensors.torch import save_file

from avalanche_esn_muc.registry import get_method
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.utils.hashing import hash_tensors
from avalanche_esn_muc.utils.rng import fork_seeded_rng
from experiments.common import pacs
from experiments.common.protocols import Run

IMAGE_SIZE, DOMAIN_COUNT, CLASS_COUNT, EPOCH_COUNT = 8, 3, 4, 1
TRAIN_PER_CLASS, TEST_PER_CLASS = 6, 2
MAX_RANDOM_FEATURES = 8
VIT_ARCHITECTURE = "vit_tiny_patch16_224"
VIT_ARGUMENTS = {"img_size": IMAGE_SIZE, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}


def shrink_fields(fields: dict[str, Any], input_directory: Path) -> tuple[dict[str, Any], dict[str, Path]]:
    """Return the `RunConfig` `fields` at the smoke size, and the directory of each dataset that they name.

    The synthetic images and the backbone are written to `input_directory` on the first call.
    """
    image_directory, backbone_directory = input_directory / "domains", input_directory / "backbone"
    if not (backbone_directory / "config.json").exists():
        _write_images(image_directory)
        _write_backbone(backbone_directory)
    model, strategy = (dict(fields.get(key, {})) for key in ("model_settings", "strategy_settings"))
    fields = fields | {"epochs": EPOCH_COUNT, "model_settings": model, "strategy_settings": strategy}
    if fields["data"] not in pacs.STREAM_NAMES:
        fields |= {"experiences": 2, "first_experiences": None}
    if fields["method"] == "esn-plus":
        strategy["random_features"] = min(strategy.get("random_features", MAX_RANDOM_FEATURES), MAX_RANDOM_FEATURES)
    if get_method(fields["method"]).uses_backbone:
        fields["backbone"] = f"local-dir:{backbone_directory}"
        if "preprocessing" in model:
            model["preprocessing"] = model["preprocessing"] | {"size": [IMAGE_SIZE] * 2, "resize": IMAGE_SIZE + 2}
    else:
        model["preprocessing"] = {"size": [IMAGE_SIZE] * 2}
        strategy |= {"side_epochs": 2, "side_views": 1}
    directories = {fields["data"]: image_directory / "0", fields.get("ood", ""): image_directory / "1"}
    return fields, directories | {"pacs": image_directory}


def get_directory_name(run: Run, config: RunConfig) -> str:
    """Return a name that is equal for runs that differ only in the fields that `shrink_fields` replaces."""
    executor_arguments = None if run.base_name else getattr(run.execute, "keywords", None)
    return hash_tensors(context=f"{config}{executor_arguments}")


def _write_images(directory: Path) -> None:
    generator = np.random.default_rng(0)
    colors = generator.integers(40, 215, (CLASS_COUNT, 3))
    for domain, label, index in np.ndindex(DOMAIN_COUNT, CLASS_COUNT, TRAIN_PER_CLASS + TEST_PER_CLASS):
        path = directory / str(domain) / ("train" if index < TRAIN_PER_CLASS else "test") / str(label) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = colors[label] + generator.integers(-40, 40, (IMAGE_SIZE, IMAGE_SIZE, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(path)


def _write_backbone(directory: Path) -> None:
    """Write a random ViT in the layout that timm loads as `local-dir:directory`."""
    with fork_seeded_rng("smoke"):
        vit = timm.create_model(VIT_ARCHITECTURE, num_classes=0, **VIT_ARGUMENTS)
    directory.mkdir(exist_ok=True)
    save_file(vit.state_dict(), directory / "model.safetensors")
    config = {"architecture": VIT_ARCHITECTURE, "num_classes": 0, "model_args": VIT_ARGUMENTS}
    (directory / "config.json").write_text(json.dumps(config | {"pretrained_cfg": vit.pretrained_cfg}))
