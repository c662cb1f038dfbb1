"""The arguments of `esn-muc`. This module does not import torch."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import NoReturn

from avalanche_esn_muc import __version__
from avalanche_esn_muc.registry import METHODS
from avalanche_esn_muc.runs.config import DATASET_NAMES, OOD_DATASET_NAMES


class SingleLineErrorParser(ArgumentParser):
    """Report a usage error as one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def create_parser() -> ArgumentParser:
    """Create the parser. Its result has the subcommand's name in `command`."""
    parser = SingleLineErrorParser(
        prog="esn-muc", description="Train an image classifier on new classes without storing earlier images."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    subparsers.add_parser("demo", help="compare the methods with naive fine-tuning on handwritten digits")
    _add_train_arguments(
        subparsers.add_parser("train", help="train on an image directory or a named dataset; repeat it to resume")
    )
    _add_predict_arguments(subparsers.add_parser("predict", help="print the predicted label of each image as CSV"))
    _add_evaluate_arguments(subparsers.add_parser("evaluate", help="score a model on labeled images, with a report"))
    for subparser in subparsers.choices.values():
        subparser.add_argument("--device", help="cpu, cuda, cuda:N or mps (default: CUDA or MPS if available)")
    _add_edit_arguments(subparsers.add_parser("edit", help="remove or rename classes, into a new run"))
    export_parser = subparsers.add_parser("export", help="write a model as one ONNX file")
    _add_model_argument(export_parser)
    export_parser.add_argument("--out", required=True, type=Path, metavar="MODEL.onnx", dest="output_path")
    return parser


def _add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument("model_directory", type=Path, metavar="RUN", help="a finished run or a saved model")


def _add_output_argument(parser: ArgumentParser, metavar: str, help_text: str) -> None:
    parser.add_argument("--out", required=True, type=Path, metavar=metavar, dest="output_directory", help=help_text)


def _add_domains_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--domains",
        action=BooleanOptionalAction,
        help="whether the subdirectories of the data directory are domains (default: detected from the layout)",
    )


def _add_train_arguments(parser: ArgumentParser) -> None:
    backbone_methods = ", ".join(name for name, spec in METHODS.items() if spec.uses_backbone)
    ood_methods = ", ".join(name for name, spec in METHODS.items() if spec.ood_usage != "ignored")
    parser.add_argument("--method", required=True, choices=tuple(METHODS), help="the continual-learning method")
    parser.add_argument(
        "--data",
        required=True,
        type=Path,
        metavar="NAME_OR_DIRECTORY",
        help=f"[DOMAIN/][train|test/]CLASS/IMAGES, or the name or directory of one of {', '.join(DATASET_NAMES)}",
    )
    _add_output_argument(parser, "RUN", "the output directory for the model, results.json and report.html")
    parser.add_argument(
        "--experiences",
        type=int,
        metavar="N",
        help="split the classes into N stages (default: 1, one per domain, or the paper's number for a named dataset)",
    )
    parser.add_argument("--epochs", type=int, metavar="N", help="epochs per stage (default: depends on --method)")
    parser.add_argument("--seed", type=int, metavar="N", help="the seed of the test split and of training (default: 0)")
    parser.add_argument(
        "--backbone",
        metavar="NAME",
        help=f"for {backbone_methods}: the timm name of a pretrained network, or local-dir:PATH (default: ViT-B/16)",
    )
    parser.add_argument(
        "--adapters",
        action="store_true",
        help=f"for {backbone_methods}: adapt a transformer backbone to the first stage",
    )
    parser.add_argument(
        "--image-size",
        type=int,
        metavar="N",
        help="the input resolution, N x N pixels (default: the backbone's, or 32 without a backbone)",
    )
    parser.add_argument(
        "--ood",
        type=Path,
        metavar="NAME_OR_DIRECTORY",
        help=f"out-of-distribution images for {ood_methods}: {', '.join(OOD_DATASET_NAMES)}, or a directory",
    )
    parser.add_argument(
        "--from",
        type=Path,
        metavar="RUN",
        dest="parent_run_directory",
        help="continue training the model of this finished run",
    )
    parser.add_argument(
        "--cache",
        type=Path,
        metavar="DIRECTORY",
        dest="cache_directory",
        help="store ESN's tokens or MUC's first stage here for later runs",
    )
    _add_domains_argument(parser)
    parser.add_argument(
        "--exact-class-names",
        action="store_true",
        help="accept class names that differ only in case or spacing as separate classes",
    )
    parser.add_argument(
        "--flip",
        action=BooleanOptionalAction,
        help="mirror half of the training images (default: only for a named dataset, or as in the parent run)",
    )
    parser.add_argument(
        "--intensity-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="black and white in 16-bit, 32-bit and float images (default: from the training images)",
    )
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        help="the precision of the network (default: auto, which is bfloat16 where that is faster)",
    )


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    _add_model_argument(parser)
    parser.add_argument("data", type=Path, metavar="DATA", help="[DOMAIN/][test/]CLASS/IMAGES")
    _add_output_argument(parser, "DIRECTORY", "the output directory for report.html, errors.csv and evaluation.json")
    parser.add_argument(
        "--parent",
        type=Path,
        metavar="RUN",
        dest="parent_directory",
        help="the model to compare with (default: the run's parent, if it is in the same directory)",
    )
    _add_domains_argument(parser)


def _add_edit_arguments(parser: ArgumentParser) -> None:
    _add_model_argument(parser)
    _add_output_argument(parser, "NEW_RUN", "the output directory, which must be missing or empty")
    parser.add_argument("--remove", action="append", default=[], metavar="NAME", help="remove a class; repeatable")
    parser.add_argument(
        "--rename", action="append", default=[], nargs=2, metavar=("OLD", "NEW"), help="rename a class; repeatable"
    )


def _add_predict_arguments(parser: ArgumentParser) -> None:
    _add_model_argument(parser)
    parser.add_argument(
        "paths", type=Path, metavar="IMAGE_OR_DIRECTORY", nargs="+", help="directories are searched recursively"
    )
    parser.add_argument("--top-k", type=int, metavar="N", help="also print the N most probable classes")
