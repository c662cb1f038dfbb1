"""The `train` command."""

from argparse import Namespace

from avalanche_esn_muc.runs.config import RunConfig


def run_command(options: Namespace) -> None:
    """Train or resume a run, and print its accuracy and forgetting."""
    config = RunConfig(
        method=options.method,
        data=options.data,
        experiences=options.experiences,
        domains=options.domains,
        epochs=options.epochs,
        seed=options.seed,
        backbone=options.backbone,
        image_size=options.image_size,
        ood=options.ood,
        precision=options.precision,
        parent_run_directory=options.parent_run_directory,
        flip=options.flip,
        intensity_range=tuple(options.intensity_range) if options.intensity_range else None,
        exact_class_names=options.exact_class_names,
        model_settings={"adapters": True} if options.adapters else {},
    )
    # These modules import torch, which takes seconds, so the config is validated first.
    from avalanche_esn_muc.evaluation.prediction import escape_surrogates
    from avalanche_esn_muc.runs.directory import REPORT_FILENAME
    from avalanche_esn_muc.runs.runner import run_training
    from avalanche_esn_muc.runs.summary import describe_results
    from avalanche_esn_muc.utils import distributed

    output_directory = options.output_directory
    results = run_training(config, output_directory, cache_directory=options.cache_directory, device=options.device)
    if distributed.is_main():
        lines = [*describe_results(results), f"The report is {output_directory / REPORT_FILENAME}"]
        print(escape_surrogates("\n".join(lines)))
