"""Why a record or a request cannot be read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from tooltune.errors import first_line

T = TypeVar("T")

MAX_DEPTH = 64


@dataclass(frozen=True)
class Dropped:
    """`reason` is the name that it is counted under."""

    reason: str
    detail: str = ""


class BadRecord(Exception):
    """Raised by a reader that cannot read its input whole."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.dropped = Dropped(reason, detail)


def too_deep() -> BadRecord:
    return BadRecord("too_deep", f"nested deeper than the limit of {MAX_DEPTH} levels")


@contextmanager
def wrong_shapes_refused() -> Iterator[None]:
    """Inside it, a field of the wrong shape raises `BadRecord`, so that readers need not check each one's type."""
    try:
        yield
    except RecursionError as error:
        raise too_deep() from error
    except (ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
        raise BadRecord("malformed_record", f"{type(error).__name__}: {first_line(error)}") from error


def attempt(read: Callable[..., T], *arguments: Any) -> T | Dropped:
    """What the reader gives, or why it cannot."""
    try:
        with wrong_shapes_refused():
            return read(*arguments)
    except BadRecord as bad:
        return bad.dropped
