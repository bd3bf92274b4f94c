"""The entry point. Commands are imported only when they run, so that --help answers at once."""

import argparse
import importlib
import io
import logging
import os
import sys
import warnings

from tooltune.cli import parser
from tooltune.errors import RunError, Stopped, UsageError, first_line, is_disk_full

EXIT_CODES = {UsageError: 2, RunError: 1, Stopped: 130}


class _Formatter(logging.Formatter):
    """Plain lines, with warnings marked."""

    def format(self, record: logging.LogRecord) -> str:
        mark = "warning: " if record.levelno >= logging.WARNING else ""
        return mark + super().format(record)


def set_up_logging() -> None:
    """Sends rank 0's progress and warnings to standard error, and quietens the libraries."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    log = logging.getLogger("tooltune")
    log.handlers = [handler]
    log.propagate = False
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
        handler = getattr(importlib.import_module(f"tooltune.cli.{module}"), function)
        handler(arguments)
    except (UsageError, RunError, Stopped):
        raise
    except (PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise UsageError(f"{error.filename or first_line(error)}: {error.strerror}. Check that path.") from error
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise RunError("The disk is full. Free some space, then repeat the command.") from error


def main(argv: list[str] | None = None) -> int:
    """Runs one command, and gives its exit code."""
    arguments = parser.parse(sys.argv[1:] if argv is None else argv)
    set_up_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that lacks a character must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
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
