"""Shows how far a long loop has come: as a bar in a terminal, and as a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)
T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 15


def shown(items: Iterable[T], doing: str, unit: str, total: int | None = None) -> Iterator[T]:
    """Yields the items. A loop that ends soon shows nothing."""
    if sys.stderr.isatty():
        yield from tqdm(items, desc=doing, total=total, unit=f" {unit}", leave=False, delay=2)
        return
    due = time.monotonic() + _SECONDS_BETWEEN_LINES
    for count, item in enumerate(items, 1):
        if time.monotonic() >= due:
            log.info("%s: %s %s.", doing, f"{count:,} of {total:,}" if total else f"{count:,}", unit)
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
        yield item
