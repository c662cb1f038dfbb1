"""The `esn-muc` command.

`parser` defines the arguments. Each subcommand is a module of the same name with a function `run_command`, which is
imported after parsing, so that `--help` and usage errors do not wait for torch.
"""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from avalanche_esn_muc.cli.parser import create_parser

# By shell convention, 128 plus the number of the signal.
SIGINT_EXIT_STATUS = 130
SIGPIPE_EXIT_STATUS = 141

logger = logging.getLogger("avalanche_esn_muc")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, printing an error in the user's input as one line on standard error.

    Args:
        arguments: The arguments after the program name. Default: `sys.argv[1:]`.

    Returns:
        The exit status.
    """
    options = create_parser().parse_args(arguments)
    try:
        with _log_to_stderr():
            import_module(f"{__name__}.{options.command}").run_command(options)
    except KeyboardInterrupt:
        print("esn-muc: interrupted; the same `train` command resumes from the last finished epoch", file=sys.stderr)
        return SIGINT_EXIT_STATUS
    except BrokenPipeError:
        # Otherwise the interpreter raises the error again when it flushes the stream at exit.
        sys.stdout = None
        return SIGPIPE_EXIT_STATUS
    except (ValueError, OSError, FloatingPointError) as error:
        print("esn-muc: error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    return 0


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Print this package's log messages and warnings on rank 0, and suppress the warnings of other packages."""
    handler = logging.StreamHandler()
    if os.environ.get("RANK", "0") == "0":
        logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        # Importing Avalanche emits solver and deprecation warnings that the user cannot act on.
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("always", module="avalanche_esn_muc", category=UserWarning)
            warnings.showwarning = lambda message, *_, **__: logger.warning("esn-muc: warning: %s", message)
            yield
    finally:
        logger.removeHandler(handler)
