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
    started = time.monotonic()
    due = started + _SECONDS_BETWEEN_LINES
    for count, item in enumerate(items, 1):
        if (now := time.monotonic()) >= due:
            done = f"{count:,} of {total:,} {unit}" if total else f"{count:,} {unit}"
            # Items come in batches, so the first few say little about the pace.
            left = time_left(now - started, count, total - count) if total and 10 * count >= total else ""
            log.info("%s: %s.%s", doing, done, left)
            due = now + _SECONDS_BETWEEN_LINES
        yield item


def time_left(seconds: float, done: int, to_do: int) -> str:
    """A sentence to add to a line of progress, at the pace so far. It is empty if under a minute is left."""
    left = seconds / done * to_do
    return f" About {duration(left)} left." if left >= 60 else ""


def duration(seconds: float) -> str:
    hours, minutes = divmod(int(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if minutes else "under 1 min"
