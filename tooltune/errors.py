"""Errors that are shown to the user as one message."""

import difflib
import errno
import importlib.util
import re
from collections.abc import Iterable

# The last two are all that torch.save says of it.
_NO_ROOM = re.compile(
    "No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing|inline_container.*unexpected pos"
)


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


def is_disk_full(error: BaseException | None) -> bool:
    """Whether a write found no room. torch, safetensors and tokenizers say so only in words."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        if _NO_ROOM.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def require_extra(extra: str, *modules: str) -> None:
    """Refuses to go on unless these modules are installed, and names the extra that has them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(f"This needs {module}. In the tooltune checkout, run: pip install '.[{extra}]'")
