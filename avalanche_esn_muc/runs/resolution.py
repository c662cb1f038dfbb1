"""Resolution of a `RunConfig` into complete settings and lists of images."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_esn_muc.benchmarks.directory_layout import LayoutReader, check_class_spelling
from avalanche_esn_muc.benchmarks.image_folder import select_intensity_range, split_into_experiences
from avalanche_esn_muc.benchmarks.named import detect_dataset, list_ood_sources, read_dataset
from avalanche_esn_muc.benchmarks.splits import (
    ImagesByClass,
    TrainTestSplit,
    ensure_test_images,
    hold_out_by_content,
    hold_out_by_position,
    list_sources,
    merge_classes,
    remove_duplicates,
)
from avalanche_esn_muc.data.images import ImageSource
from avalanche_esn_muc.data.inspection import ImageInfos, inspect_images
from avalanche_esn_muc.data.intensity import IntensityRange, format_interval, validate_interval
from avalanche_esn_muc.models.backbones import PAPER_BACKBONE
from avalanche_esn_muc.runs import format1
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.directory import FORMAT_VERSION, read_results
from avalanche_esn_muc.runs.settings import get_inherited_fields, get_intensity_range, serialize_config

DEFAULT_SEED = 0


class ParentRun(NamedTuple):
    """Hold what a run uses of its parent's results.json."""

    settings: dict[str, Any]
    class_names: list[str]
    test_markers: list[str]
    """See `list_test_markers`."""


@dataclass(frozen=True, kw_only=True)
class ResolvedRun:
    """Hold the inputs of a run. Code that receives one applies no default and lists no directory."""

    config: RunConfig
    """The config, with inherited and default values filled in."""
    seed: int
    """The value of `config.seed`, which is no longer None."""
    splits: list[TrainTestSplit]
    """The images of each experience. Experiences without training images come last."""
    ood_sources: list[ImageSource]
    """The out-of-distribution images. Empty unless `config.uses_ood`."""
    image_infos: ImageInfos
    """The content of each file in `splits` and `ood_sources`."""
    intensity_range: IntensityRange
    """The value of the model's `Preprocessing.intensity_range`."""
    duplicate_count: int
    """The number of test images that were left out because they are also training images."""
    skipped_paths: list[Path]
    """The files in the data directory that the layout does not use."""
    parent: ParentRun | None
    settings: dict[str, Any]
    """The JSON form of the config, which settings.json and results.json store."""


def resolve_run(config: RunConfig, format_version: int = FORMAT_VERSION) -> ResolvedRun:
    """Fill in the unset fields of `config`, list its images and decode each file once.

    A named dataset that is missing is downloaded.

    Args:
        config: The settings of the run.
        format_version: That of the run directory, whose rules for layouts, splits and fingerprints apply.

    Raises:
        ValueError: If `config` conflicts with its parent run, an image is unreadable, or the data is ambiguous or
            cannot be split as requested.
    """
    is_format_1 = format_version == 1
    parent = _read_parent_run(config.parent_run_directory) if config.parent_run_directory else None
    config, known_classes = _resolve_config(config, parent, is_format_1), parent.class_names if parent else []
    reader_class = format1.Format1LayoutReader if is_format_1 else LayoutReader
    reader = reader_class(has_domains=config.domains, known_classes=known_classes, ood_directory=config.ood)
    domains = read_dataset(config.data, reader)
    if not (config.exact_class_names or is_format_1):
        check_class_spelling(domains, known_classes)
    _check_class_count(config, domains)
    # The files of a named dataset never change, and published results are measured on all of its test images.
    is_fixed_data = is_format_1 or config.paper_protocol
    splits, infos, duplicate_count = _create_experience_splits(config, domains, is_fixed_data)
    ood_sources = list_ood_sources(config.ood) if config.ood and config.uses_ood else []
    infos |= inspect_images(ood_sources)
    intensity_range: IntensityRange = config.intensity_range or "unchecked"
    if not is_format_1:
        intensity_range = _resolve_intensity_range(config, parent, splits, infos)
    settings = serialize_config(config, splits, ood_sources, infos, intensity_range)
    return ResolvedRun(
        config=config,
        seed=config.seed or DEFAULT_SEED,
        splits=splits,
        ood_sources=ood_sources,
        image_infos=infos,
        intensity_range=intensity_range,
        duplicate_count=duplicate_count,
        skipped_paths=reader.skipped_paths,
        parent=parent,
        settings=format1.convert_settings(settings, splits, ood_sources) if is_format_1 else settings,
    )


def _read_parent_run(run_directory: Path) -> ParentRun:
    results = read_results(run_directory)
    class_names = list(dict.fromkeys(name for names in results["stage_classes"] for name in names))
    return ParentRun(results["settings"], class_names, results.get("test_markers", []))


def _resolve_config(config: RunConfig, parent: ParentRun | None, is_format_1: bool) -> RunConfig:
    """Fill in each unset field from the parent run, the paper's protocol or the defaults, in that order."""
    method_spec, dataset_name = config.method_spec, detect_dataset(config.data)
    defaults: dict[str, Any] = {
        "epochs": method_spec.load_strategy_class().EPOCHS,
        "seed": DEFAULT_SEED,
        "backbone": PAPER_BACKBONE if method_spec.uses_backbone else None,
        "precision": "auto",
        "flip": False,
    } | method_spec.get_dataset_defaults(dataset_name)
    if parent:
        defaults |= _get_parent_fields(config, parent)
    else:
        config = replace(
            config,
            model_settings=defaults.pop("model_settings", {}) | config.model_settings,
            strategy_settings=defaults.pop("strategy_settings", {}) | config.strategy_settings,
        )
    config = replace(config, paper_protocol=config.paper_protocol or dataset_name is not None)
    defaults["flip"] = defaults["flip"] or config.paper_protocol or is_format_1
    if is_format_1 or defaults.get("split_seed") is None:
        defaults["split_seed"] = defaults["seed"] if config.seed is None else config.seed
    return replace(config, **{name: value for name, value in defaults.items() if getattr(config, name) in (None, {})})


def _get_parent_fields(config: RunConfig, parent: ParentRun) -> dict[str, Any]:
    """Return the fields that `config` inherits, after checking that it can continue the parent run."""
    parent_fields, description = get_inherited_fields(parent.settings), f"the parent run {config.parent_run_directory}"
    for name in ("method", "backbone"):
        if (value := getattr(config, name)) not in (None, parent_fields[name]):
            raise ValueError(f"{description} has {name} {parent_fields[name]}, got {value}")
    if config.model_settings.get("adapters") and not parent_fields["model_settings"].get("adapters"):
        raise ValueError(f"{description} has no adapters; adding them would change the inputs of its heads")
    return parent_fields


def _resolve_intensity_range(
    config: RunConfig, parent: ParentRun | None, splits: list[TrainTestSplit], infos: ImageInfos
) -> IntensityRange:
    parent_range = get_intensity_range(parent.settings) if parent else None
    if config.intensity_range is None:
        is_fixed = isinstance(parent_range, tuple)
        hint = "convert the images, or pass that range as" if is_fixed else "state black and white with"
        return select_intensity_range(splits, infos, parent_range, f"{hint} --intensity-range LOW HIGH")
    validate_interval(config.intensity_range)
    if isinstance(parent_range, tuple) and parent_range != config.intensity_range:
        raise ValueError(
            f"the parent run {config.parent_run_directory} has the intensity range {list(parent_range)}, "
            f"got {format_interval(config.intensity_range)}"
        )
    return config.intensity_range


def _check_class_count(config: RunConfig, domains: list[TrainTestSplit]) -> None:
    accepts_one_class = config.parent_run_directory and config.method_spec.accepts_one_class_update
    if len({class_name for domain in domains for class_name in domain.train}) == 1 and not accepts_one_class:
        raise ValueError(
            f"{config.data} contains one class, but a stage requires at least two; "
            "only the Plus methods with --from accept one"
        )


def _create_experience_splits(
    config: RunConfig, domains: list[TrainTestSplit], is_fixed_data: bool
) -> tuple[list[TrainTestSplit], ImageInfos, int]:
    """Return the images of each experience, their content, and the number of duplicates removed from the test sets."""
    seed = config.split_seed or DEFAULT_SEED
    if config.validation:
        domains = [replace(domain, test={}) for domain in domains if domain.train]
    infos = {} if is_fixed_data else inspect_images(list_sources(domains))
    selected_domains = []
    for domain in domains:
        if domain.is_automatic:
            domain = hold_out_by_position(domain, seed) if is_fixed_data else hold_out_by_content(domain, seed, infos)
        train_images = _truncate_classes(domain.train, config.train_per_class)
        domain = replace(domain, train=train_images, test=_truncate_classes(domain.test, config.test_per_class))
        selected_domains.append(hold_out_by_position(domain, seed) if config.validation else domain)
    class_order_seed = (config.seed or DEFAULT_SEED) if config.shuffle else None
    splits, duplicate_count = split_into_experiences(selected_domains, config.experiences, class_order_seed), 0
    splits = [split for split in splits if split.train][: config.first_experiences] + [
        split for split in splits if not split.train
    ]
    if is_fixed_data:
        infos = inspect_images(list_sources(splits))
    else:
        splits, duplicate_count = remove_duplicates([ensure_test_images(each, seed, infos) for each in splits], infos)
    return _merge_training_images(splits) if config.joint else splits, infos, duplicate_count


def _merge_training_images(splits: list[TrainTestSplit]) -> list[TrainTestSplit]:
    """Move all training images into the first split. Test images stay apart, so each set gets its own accuracy."""
    joint_split = replace(splits[0], train=merge_classes(split.train for split in splits))
    return [joint_split, *(replace(split, train={}) for split in splits[1:] if split.test)]


def _truncate_classes(images_by_class: ImagesByClass, max_image_count: int | None) -> ImagesByClass:
    return {class_name: sources[:max_image_count] for class_name, sources in images_by_class.items()}
