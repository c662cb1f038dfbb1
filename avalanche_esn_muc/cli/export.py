"""The `export` command."""

from argparse import Namespace


def run_command(options: Namespace) -> None:
    """Write the model of a run as one ONNX file."""
    if not options.model_directory.exists():
        raise ValueError(f"{options.model_directory} does not exist")
    # This module imports torch, which takes seconds, so the path is validated first.
    from avalanche_esn_muc.serialization.onnx_export import export_model

    try:
        export_model(options.model_directory, options.output_path)
    except ModuleNotFoundError as error:
        raise ValueError(str(error)) from error
