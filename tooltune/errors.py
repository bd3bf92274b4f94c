"""Errors that are shown to the user as one message."""

import difflib
import errno
import importlib.util
import os
import shutil
from collections.abc import Iterable
from pathlib import Path


class UsageError(Exception):
    """A mistake of the user's. The message names the cause and the mend."""


class RunError(Exception):
    """A run that started and could not finish."""


class Stopped(Exception):
    """A signal ended the run after its work was saved."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def is_disk_full(error: BaseException, folder: Path = Path()) -> bool:
    """Whether a write found no room. torch and safetensors raise errors of their own, so the disk is asked too."""
    is_told = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    # A read-only image has no free space either.
    return is_told or (os.access(folder, os.W_OK) and shutil.disk_usage(folder).free < 2**20)


def require_extra(extra: str, *modules: str) -> None:
    """Refuses to go on unless these modules are installed, and names the extra that has them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(f"This needs {module}. In the tooltune checkout, run: pip install '.[{extra}]'")


def missing_from_run(file: Path) -> UsageError:
    """The error for a file that was made before the first update, and so cannot be made again on a resume."""
    return UsageError(f"{file} is missing, and the run cannot go on without it. Restore it from a copy.")
