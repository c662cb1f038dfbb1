"""The `evaluate` command."""

from argparse import Namespace

from avalanche_esn_muc.utils.files import check_directory


def run_command(options: Namespace) -> None:
    """Score a model on a labeled directory, and print the main results."""
    check_directory(options.data, "data")
    # These modules import torch, which takes seconds, so the path is validated first.
    from avalanche_esn_muc.evaluation.prediction import escape_surrogates
    from avalanche_esn_muc.runs.directory import REPORT_FILENAME
    from avalanche_esn_muc.runs.evaluation import evaluate_run
    from avalanche_esn_muc.runs.evaluation_report import describe_evaluation

    evaluation = evaluate_run(
        options.model_directory,
        options.data,
        options.output_directory,
        parent_directory=options.parent_directory,
        domains=options.domains,
        device=options.device,
    )
    lines = [*describe_evaluation(evaluation), f"The report is {options.output_directory / REPORT_FILENAME}"]
    print(escape_surrogates("\n".join(lines)))
