"""Errors that are shown to the user as one message."""

import difflib
import importlib.util
from collections.abc import Iterable


class UsageError(Exception):
    """A mistake of the user's. The message names the cause and the mend."""


class RunError(Exception):
    """A run that started and could not finish."""


class Stopped(Exception):
    """A signal ended the run after its work was saved."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(f"This needs {module}. In the tooltune checkout, run: pip install '.[{extra}]'")
