"""Finds a day that an answer in English gives wrongly in words, as "tomorrow" or "Tuesday"."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, timedelta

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
    this_turn = " ".join(f"{turn.content} {turn.calls}" for turn in turns[start:])
    meant = _dates_in(this_turn)
    if not meant or _has_date(answer) or not (_has_date(reference) or _DAY_WORD.search(reference)):
        return
    today = _today(turns)
    for written, plain in outcomes.statements(answer):
        for found in _DAY_WORD.finditer(written[: len(plain)]):
            word = found[0].lower()
            if word in f"{reference} {this_turn}".lower() or outcomes.is_negated(plain, found.start()):
                continue
            if word in WEEKDAYS:
                fits = any(WEEKDAYS[day.weekday()] == word for day in meant)
            else:
                fits = today is None or today + timedelta(_DAYS_FROM_TODAY[word]) in meant
            if not (fits or (word == "today" and _tells_when_it_acted(written))):
                yield found[0], f"the day is {min(meant)}"


def _has_date(text: str) -> bool:
    return any(mention.kind == "date" for mention in mentions(text))


def _dates_in(text: str) -> set[date]:
    """Those that have a year."""
    found = set()
    for mention in mentions(text):
        for year, month, day in mention.readings if mention.kind == "date" else ():
            with suppress(ValueError):
                found.add(date(year or 0, month, day))
    return found


def _today(turns: Sequence[Turn]) -> date | None:
    """As the system prompt gives it."""
    prompt = "\n".join(turn.content for turn in turns if turn.role == "system")
    given = {
        day for _, plain in outcomes.sentences(prompt) if _TELLS_THE_DATE.search(plain) for day in _dates_in(plain)
    }
    return given.pop() if len(given) == 1 else None


def _tells_when_it_acted(sentence: str) -> bool:
    """As in "it was cancelled today", and not "it is booked today at 11:00"."""
    has_time = any(mention.kind == "time" for mention in mentions(sentence))
    return not has_time and any(outcomes.actions_claimed(sentence, states_too=True))
