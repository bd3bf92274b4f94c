"""The entry point. Commands are imported only when they run, so that --help answers at once."""

import argparse
import importlib
import logging
import os
import sys
import warnings

from tooltune.cli import parser
from tooltune.errors import RunError, Stopped, UsageError, first_line

EXIT_CODES = {UsageError: 2, RunError: 1, Stopped: 130}


def set_up_logging() -> None:
    log = logging.getLogger("tooltune")
    handler = logging.StreamHandler(sys.stderr)
    handler.addFilter(
        lambda record: record.__dict__.update(mark="warning: " * (record.levelno >= logging.WARNING)) or True
    )
    handler.setFormatter(logging.Formatter("%(mark)s%(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    if not os.environ.get("TOOLTUNE_DEBUG"):
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        warnings.filterwarnings("ignore", category=FutureWarning)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _run(arguments: argparse.Namespace) -> None:
    module, function = arguments.handler.split(":")
    try:
        getattr(importlib.import_module(f"tooltune.cli.{module}"), function)(arguments)
    except (PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise UsageError(f"{error.filename or first_line(error)}: {error.strerror}. Check that path.") from error


def main(argv: list[str] | None = None) -> int:
    arguments = parser.parse(sys.argv[1:] if argv is None else argv)
    set_up_logging()
    try:
        _run(arguments)
    except (UsageError, RunError, Stopped) as error:
        if os.environ.get("TOOLTUNE_DEBUG"):
            raise
        print(error if isinstance(error, Stopped) else f"error: {error}", file=sys.stderr)
        return next(code for kind, code in EXIT_CODES.items() if isinstance(error, kind))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As when the output goes to `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
