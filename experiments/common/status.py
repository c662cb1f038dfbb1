"""Descriptions of how a result deviates from the paper's protocol, derived from the settings that it stores."""

from collections.abc import Iterable, Sequence

from experiments.common.protocols import SIZES, Result, Run

DATASET_LABELS = {
    "cifar100": "CIFAR-100",
    "tiny-imagenet": "Tiny ImageNet",
    "core50": "CORe50",
    "five-datasets": "5-Datasets",
    "split-domainnet": "Split DomainNet",
    "fashion-mnist": "Fashion-MNIST",
    "pacs-domains": "PACS",
    "pacs-cross-domain": "PACS",
    "svhn": "SVHN",
    "gtsrb": "traffic signs",
    "traffic-signs": "traffic signs",
    "facescrub": "FaceScrub",
}
"""By dataset or directory name. Two names with the same label denote the same dataset."""
IMAGE_COUNTS = {
    "cifar100": 60_000,
    "tiny-imagenet": 110_000,
    "core50": 164_866,
    "five-datasets": 847_127,
    "split-domainnet": 67_982,
    "svhn": 73_257,
    "gtsrb": 26_640,
}
"""Training and test images of each complete dataset. For an OOD dataset, training images only."""
MIN_COMPLETE_FRACTION = 0.99
"""Copies of a dataset differ by a few unreadable files."""
SUBSET_FIELDS = ("train_per_class", "test_per_class", "first_experiences", "validation")


def get_dataset_label(name: str) -> str:
    return DATASET_LABELS.get(name.lower().replace("_", "-"), name)


def get_substitute_label(run: Run, result: Result, key: str) -> str | None:
    """Return the label of the dataset that `result` used as `key` ("data" or "ood"), if `run` specifies another."""
    if not (dataset := result["settings"][key]):
        return None
    label = get_dataset_label(dataset["name"])
    return label if label != get_dataset_label(run.fields[key]) else None


def list_substitutes(run: Run, result: Result) -> list[str]:
    """Name each dataset that `result` used as a substitute."""
    labels = {key: get_substitute_label(run, result, key) for key in ("data", "ood")}
    if get_dataset_label(run.fields["data"]) == "PACS":
        labels["data"] = "PACS"  # It is in neither paper.
    roles = {"data": "data", "ood": "OOD data"}
    return [f"substitute {roles[key]} ({label})" for key, label in labels.items() if label]


def list_deviations(run: Run, size: str, result: Result) -> list[str]:
    """List the deviations of `result` from the protocol of `run`. An empty list means the full protocol."""
    if size not in SIZES:
        return [f"{size} size"]
    reductions = _list_reductions(run, size, result["settings"])
    return ([f"shortened ({', '.join(reductions)})"] if reductions else []) + list_substitutes(run, result)


def format_status(size: str, results_by_run: Iterable[tuple[Run, Sequence[Result]]]) -> str:
    """Describe the deviations of all results, and the number of seeds, which must be equal for all runs."""
    deviations, notes, seed_count = [], [], 0
    for run, results in results_by_run:
        seed_count = len(results)
        for result in results:
            deviations += list_deviations(run, size, result)
            notes += _list_ood_subsets(run, result) if size in SIZES else []
    seeds = "1 seed" if seed_count == 1 else f"{seed_count} seeds"
    return ", ".join(dict.fromkeys([*(deviations or ["full protocol"]), *notes, seeds]))


def _list_ood_subsets(run: Run, result: Result) -> list[str]:
    """Describe any subset of the specified OOD dataset. It is no deviation: the paper states no image count."""
    if not (ood := result["settings"]["ood"]) or get_substitute_label(run, result, "ood"):
        return []
    subset = _describe_subset(run.fields["ood"], ood["images"])
    return [f"{subset} of {get_dataset_label(ood['name'])} as OOD data"] if subset else []


def _describe_subset(dataset: str, image_count: int) -> str | None:
    full_count = IMAGE_COUNTS.get(dataset, 0)
    return f"{image_count:,} of {full_count:,} images" if image_count < MIN_COMPLETE_FRACTION * full_count else None


def _list_reductions(run: Run, size: str, settings: Result) -> list[str]:
    """List the `settings` that are smaller than in the paper's protocol, because of `size` or of the dataset."""
    fields = run.get_fields(size)
    changed_keys = {key for key, value in fields.items() if value != run.fields.get(key)}
    units = {"epochs": "epochs", "train_per_class": "images per class", "first_experiences": "stages"}
    reductions = [f"{settings[key]} {unit}" for key, unit in units.items() if key in changed_keys]
    if "image_size" in changed_keys:
        reductions.append(f"{settings['image_size']} pixels")
    if "strategy_settings" in changed_keys:
        reductions.append(f"{fields['strategy_settings']['exemplars']} exemplars")
    if "backbone" in changed_keys:
        reductions.append(settings["backbone"].partition(".")[0])
    if not any(fields.get(key) for key in SUBSET_FIELDS):
        reductions += filter(None, [_describe_subset(run.fields["data"], settings["data"]["images"])])
    return reductions
