"""The `predict` command."""

import sys
from argparse import Namespace


def run_command(options: Namespace) -> None:
    """Print the prediction for each image as CSV."""
    for path in (options.model_directory, *options.paths):
        if not path.exists():
            raise ValueError(f"{path} does not exist")
    # This module imports torch, which takes seconds, so the paths are validated first.
    from avalanche_esn_muc.evaluation.prediction import write_predictions

    write_predictions(options.model_directory, options.paths, sys.stdout, options.device, options.top_k)
