"""Factories for the model, the benchmark and the strategy of a resolved run."""

from dataclasses import replace
from typing import Any

from avalanche.benchmarks import CLScenario

from avalanche_esn_muc.benchmarks.image_folder import create_benchmark
from avalanche_esn_muc.data.images import ImageSourceDataset
from avalanche_esn_muc.data.inspection import list_extrema
from avalanche_esn_muc.data.intensity import infer_intensity_range
from avalanche_esn_muc.data.preprocessing import SMALL_IMAGES, Preprocessing
from avalanche_esn_muc.data.token_cache import TokenCache
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.registry import load_model_class
from avalanche_esn_muc.runs.resolution import ResolvedRun
from avalanche_esn_muc.serialization.saved_models import load_model
from avalanche_esn_muc.training.strategy import StagedStrategy


def create_model(run: ResolvedRun) -> StagedModel[Any]:
    """Load the model of the parent run, or create a new one with torch's global random number generator."""
    model = _load_or_create_model(run)
    model.preprocessing = replace(model.preprocessing, flip=bool(run.config.flip), intensity_range=run.intensity_range)
    return model


def _load_or_create_model(run: ResolvedRun) -> StagedModel[Any]:
    config, method_spec = run.config, run.config.method_spec
    arguments: dict[str, Any] = {"precision": config.precision, **config.model_settings}
    if config.parent_run_directory:
        model = load_model(config.parent_run_directory)
        if not model.class_names:
            raise ValueError(f"the model in {config.parent_run_directory} has no class_names to match directories with")
        if config.image_size and model.preprocessing.size != (config.image_size, config.image_size):
            raise ValueError(
                f"the parent run {config.parent_run_directory} has the image size {model.preprocessing.size}, "
                f"got {config.image_size}"
            )
        model.precision = arguments["precision"]
        return model
    if "preprocessing" in arguments:
        arguments["preprocessing"] = Preprocessing.from_json(arguments["preprocessing"])
    if method_spec.uses_backbone:
        arguments["backbone"] = config.backbone
    if config.image_size and "preprocessing" in arguments:
        raise ValueError("image_size and model_settings['preprocessing'] both set the resolution; pass only one")
    if config.image_size and method_spec.uses_backbone:
        arguments["image_size"] = config.image_size
    elif config.image_size:
        arguments["preprocessing"] = replace(SMALL_IMAGES, size=(config.image_size, config.image_size))
    model_class: type[StagedModel[Any]] = load_model_class(arguments.pop("kind", method_spec.model_kind))
    return model_class(**arguments, **({} if config.uses_ood else method_spec.model_settings_without_ood))


def create_run_benchmark(run: ResolvedRun, model: StagedModel[Any]) -> CLScenario:
    """Create the benchmark of `run` with the transforms of `model`. Classes in `model.class_names` keep their ids."""
    return create_benchmark(run.splits, model.class_names, model.train_transform, model.eval_transform)


def create_strategy(
    run: ResolvedRun, model: StagedModel[Any], token_cache: TokenCache, **kwargs: Any
) -> StagedStrategy:
    """Create the strategy of `run`.

    Args:
        run: The resolved run.
        model: The result of `create_model`.
        token_cache: Passed to the strategy if the method uses a pretrained backbone.
        **kwargs: Strategy arguments that do not affect the result, such as `device` and `evaluator`.
    """
    config, method_spec = run.config, run.config.method_spec
    if method_spec.uses_backbone:
        kwargs["cache"] = token_cache
    if run.ood_sources:
        # OOD images usually come from another source than the model's inputs, so they get their own range.
        ood_range = infer_intensity_range(list_extrema(run.ood_sources, run.image_infos))
        is_unchecked = run.intensity_range == "unchecked"
        kwargs["ood_data"] = ImageSourceDataset(run.ood_sources, (), "unchecked" if is_unchecked else ood_range)
    kwargs |= {"train_epochs": config.epochs, "seed": run.seed, **config.strategy_settings}
    return method_spec.load_strategy_class()(model=model, **kwargs)
