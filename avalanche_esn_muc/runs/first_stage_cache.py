"""The cache key under which runs share the epochs of their first stage."""

from pathlib import Path
from typing import Any

from avalanche_esn_muc.runs.environment import get_versions
from avalanche_esn_muc.runs.resolution import ResolvedRun
from avalanche_esn_muc.runs.settings import serialize_config
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.hashing import hash_tensors

SECOND_PHASE_SETTINGS = frozenset(
    {"side_classifiers", "side_epochs", "side_views", "strength", "stability", "temperature", "exemplars"}
)
"""The model and strategy settings of MUC that have no effect until the first phase of the first stage ends."""


def get_first_stage_path(run: ResolvedRun, cache_directory: Path | None, precision: str) -> Path | None:
    """Return the cache file for the last epoch of the first stage, or None if `run` cannot share it.

    MUC's methods and baselines compute the same weights until that epoch ends, so the key excludes the method.

    Args:
        run: The resolved run.
        cache_directory: The directory that runs share, if any.
        precision: The precision that the model uses on the training device, with "auto" resolved.
    """
    config = run.config
    if cache_directory is None or not config.method_spec.shares_first_stage:
        return None
    if config.parent_run_directory or config.strategy_settings.get("one_stage"):
        return None
    key: dict[str, Any] = serialize_config(config, run.splits[:1], [], run.image_infos, run.intensity_range) | {
        "method": None,
        "first_experiences": None,
        "precision": precision,
        "processes": distributed.get_world_size(),
    }
    for group in ("model_settings", "strategy_settings"):
        key[group] = {name: value for name, value in key[group].items() if name not in SECOND_PHASE_SETTINGS}
    return cache_directory / f"first-task-{hash_tensors(context=f'{key}{get_versions()}')}.safetensors"
