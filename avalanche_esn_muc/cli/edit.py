"""The `edit` command."""

from argparse import Namespace


def run_command(options: Namespace) -> None:
    """Write a run with classes removed or renamed, and print its classes."""
    new_names: dict[str, str] = {}
    for old_name, new_name in options.rename:
        if new_names.setdefault(old_name, new_name) != new_name:
            raise ValueError(f"--rename gives {old_name!r} two new names, {new_names[old_name]!r} and {new_name!r}")
    # These modules import torch, which takes seconds, so the arguments are validated first.
    from avalanche_esn_muc.benchmarks.directory_layout import format_names
    from avalanche_esn_muc.evaluation.prediction import escape_surrogates
    from avalanche_esn_muc.runs.editing import edit_run

    names = edit_run(options.model_directory, options.output_directory, remove=options.remove, rename=new_names)
    print(escape_surrogates(f"Classes of {options.output_directory} ({len(names)}): {format_names(names)}"))
