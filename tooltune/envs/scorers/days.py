"""Finds a day that an answer in English gives wrongly in words, as "tomorrow" or "Tuesday"."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date

from tooltune.envs.scorers import outcomes
from tooltune.envs.scorers.mentions import mentions
from tooltune.trace import Turn

WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}
_DAY_WORD = re.compile(rf"\b({'|'.join([*WEEKDAYS, *_DAYS_FROM_TODAY])})\b(?! is\b)", re.IGNORECASE)
_TELLS_THE_DATE = re.compile(r"\b(today|current date)\b")


def wrong_days(answer: str, turns: Sequence[Turn], start: int, reference: str) -> Iterator[tuple[str, str]]:
    """Each such word, with why it is wrong. `start` is the place of the user's last message.

    It counts only where it stands in place of a date that the calls or the results give, and the reference tells.
    """
    if not _DAY_WORD.search(answer):
        return
    this_turn = " ".join(f"{turn.content} {turn.calls}" for turn in turns[start:])
    meant = _dates_in(this_turn)
    if not meant or _has_date(answer) or not (_has_date(reference) or _DAY_WORD.search(reference)):
        return
    right = _words_for(meant, _today(turns)) | set(_DAY_WORD.findall(f"{reference} {this_turn}".lower()))
    if right & set(_DAY_WORD.findall(answer.lower())):
        return
    for written, plain in outcomes.statements(answer):
        # Without a time, "today" is more often when they speak, as in "it was cancelled today".
        has_time = any(mention.kind == "time" for mention in mentions(written))
        for found in _DAY_WORD.finditer(written[: len(plain)]):
            if (has_time or found[0].lower() != "today") and not outcomes.is_negated(plain, found.start()):
                yield found[0], f"the day is {min(meant)}"


def _words_for(days: set[date], today: date | None) -> set[str]:
    """If today's date is not known, any day may be "tomorrow"."""
    gaps = {(day - today).days for day in days} if today else set(_DAYS_FROM_TODAY.values())
    return {WEEKDAYS[day.weekday()] for day in days} | {word for word, gap in _DAYS_FROM_TODAY.items() if gap in gaps}


def _has_date(text: str) -> bool:
    return any(mention.kind == "date" for mention in mentions(text))


def calendar_days(readings: Iterable[tuple[int | None, int, int]]) -> set[date]:
    """The readings of dates that have a year, and exist."""
    found = set()
    for year, month, day in readings:
        with suppress(ValueError):
            found.add(date(year or 0, month, day))
    return found


def _dates_in(text: str) -> set[date]:
    return calendar_days(reading for each in mentions(text) if each.kind == "date" for reading in each.readings)


def _today(turns: Sequence[Turn]) -> date | None:
    """As the system prompt gives it."""
    prompt = "\n".join(turn.content for turn in turns if turn.role == "system")
    given = {
        day for _, plain in outcomes.sentences(prompt) if _TELLS_THE_DATE.search(plain) for day in _dates_in(plain)
    }
    return given.pop() if len(given) == 1 else None
