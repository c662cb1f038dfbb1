"""Removal and renaming of classes, into a new run."""

import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unicodedata import normalize

from avalanche_esn_muc.benchmarks.directory_layout import format_names
from avalanche_esn_muc.evaluation.html_elements import write_page
from avalanche_esn_muc.evaluation.prediction import get_class_labels, load_trained_model
from avalanche_esn_muc.models.class_removal import remove_classes
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.runs import directory
from avalanche_esn_muc.runs.plugin_states import list_plugin_state_paths
from avalanche_esn_muc.runs.report import render_edit_report
from avalanche_esn_muc.runs.results import list_stage_classes
from avalanche_esn_muc.runs.settings import describe_parent_run
from avalanche_esn_muc.serialization.saved_models import save_model
from avalanche_esn_muc.utils.files import write_json


def edit_run(
    run_directory: str | Path,
    output_directory: str | Path,
    *,
    remove: Collection[str] = (),
    rename: Mapping[str, str] | None = None,
) -> list[str]:
    """Write a copy of a run with classes removed or renamed. No other class changes its id.

    Args:
        run_directory: A finished run or a saved model, which is not modified.
        output_directory: A missing or empty directory. It becomes a run without measurements, or a saved model if
            `run_directory` is one.
        remove: The names of the classes to remove.
        rename: The new name by old name. All renames apply at once, so two names can be swapped.

    Returns:
        The names of the classes of the new model, by ascending id.

    Raises:
        ValueError: If there is no edit, a name is not a class of the model, no class would remain, two classes would
            have the same name, or `output_directory` has content. Nothing is written.
    """
    run_directory, output_directory = Path(run_directory).expanduser(), Path(output_directory).expanduser().resolve()
    if isinstance(remove, str):
        raise ValueError(f"remove must be a collection of class names, got the string {remove!r}")
    if not remove and not rename:
        raise ValueError("there is no edit: pass --remove NAME (remove=) or --rename OLD NEW (rename=)")
    if output_directory.is_file() or (output_directory.exists() and any(output_directory.iterdir())):
        raise ValueError(f"{output_directory} exists and is not an empty directory; choose another --out")
    model = load_trained_model(run_directory)
    edit = _edit_model(model, remove, rename or {})
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    # The directory is renamed into place, so an interruption leaves no partial run.
    with TemporaryDirectory(prefix=".edit-", dir=output_directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory) / "run"
        save_model(model, staging_directory)
        for path in list_plugin_state_paths(run_directory):
            shutil.copyfile(path, staging_directory / path.name)
        if directory.is_run_finished(run_directory):
            _write_run_files(model, edit, run_directory, staging_directory)
        if output_directory.exists():
            output_directory.rmdir()
        staging_directory.rename(output_directory)
    return list(get_class_labels(model).values())


def _edit_model(model: StagedModel[Any], remove: Collection[str], rename: Mapping[str, str]) -> dict[str, Any]:
    """Apply the edit to `model` in place, and return the `edit` entry of results.json."""
    labels = get_class_labels(model)
    removed_ids = {_find_class_id(labels, name) for name in remove}
    # Directory names are read in form NFC, so a later run matches only such a name.
    new_names = {_find_class_id(labels, old): normalize("NFC", new) for old, new in rename.items()}
    if removed_ids == labels.keys():
        raise ValueError(f"at least one class must remain, but all {len(labels)} would be removed")
    for class_id, new_name in new_names.items():
        if class_id in removed_ids:
            raise ValueError(f"the class {labels[class_id]!r} cannot be both removed and renamed")
        if not new_name.strip():
            raise ValueError(f"the new name of {labels[class_id]!r} must not be blank, got {new_name!r}")
    old_names = model.class_names or map(str, range(model.num_classes))
    model.class_names = [new_names.get(class_id, name) for class_id, name in enumerate(old_names)]
    name_counts = Counter(name for class_id, name in enumerate(model.class_names) if class_id not in removed_ids)
    for new_name in new_names.values():
        if name_counts[new_name] > 1:
            raise ValueError(f"two classes would have the name {new_name!r}; classes cannot be merged")
    if removed_ids:
        remove_classes(model, removed_ids)
    renamed = {labels[class_id]: new_name for class_id, new_name in new_names.items()}
    return {"removed_class_ids": sorted(removed_ids), "renamed": renamed}


def _find_class_id(labels: Mapping[int, str], name: str) -> int:
    class_ids = [class_id for class_id, label in labels.items() if normalize("NFC", label) == normalize("NFC", name)]
    if len(class_ids) != 1:
        raise ValueError(
            f"the model has {len(class_ids) or 'no'} classes named {name!r}; "
            f"its classes are {format_names(labels.values())}"
        )
    return class_ids[0]


def _write_run_files(
    model: StagedModel[Any], edit: dict[str, Any], parent_directory: Path, run_directory: Path
) -> None:
    """Write what a child run inherits. The parent's measurements are omitted, because they describe another model."""
    parent_results = directory.read_results(parent_directory)
    settings = parent_results["settings"] | {"data": None, "parent": describe_parent_run(parent_directory)}
    header = {"format_version": directory.FORMAT_VERSION, "settings": settings}
    results = header | {
        "final_accuracy": None,
        "final_forgetting": None,
        "edit": edit,
        "stage_classes": list_stage_classes(model),
        "test_markers": parent_results.get("test_markers", []),
    }
    write_json(run_directory / directory.SETTINGS_FILENAME, header)
    write_page(run_directory / directory.REPORT_FILENAME, render_edit_report(results))
    write_json(run_directory / directory.RESULTS_FILENAME, results)
