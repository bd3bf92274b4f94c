"""Checks the values in an answer against those that its conversation gives."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import combinations
from typing import Any

from tooltune.envs.scorers.days import WEEKDAYS, calendar_days
from tooltune.envs.scorers.mentions import Mention, mentions
from tooltune.tools.results import fields, parsed
from tooltune.trace import Tool, Turn
from tooltune.utils.files import dumps
from tooltune.utils.similarity import NUMBER_WORDS, letter_words

# Among more numbers than this, nearly any figure is the sum of some two.
_MOST_TO_COMBINE = 24
_LIST_NUMBER = re.compile(r"^[ *#]*(?:step )?(\d\d?)[.):](?=\s|\*)", re.IGNORECASE | re.MULTILINE)
_ID_WORDS = {"id", "ids", "number", "no", "nr", "code", "ref", "reference"}
_AMOUNT_BEFORE = re.compile(
    r"([$€£¥₹]|\b(usd|eur|gbp|owes?|owed|costs?|paid|(balance|total|price|due) (is|of)))[\s*]*$", re.I
)
_AMOUNT_AFTER = re.compile(r"\s?([$€£¥₹%]|(euros?|dollars?|pounds?|cents?|usd|eur|gbp)\b)", re.IGNORECASE)
# Words for the same quantity, under the first of them.
_SYNONYMS = dict.fromkeys(("due", "owe", "owes", "owed", "balance", "outstanding"), "due")
_CLAUSE_END = re.compile(r"[.,;!?](?=\s|$)|\n|\b(?:and|but|so)\b")


class Given:
    """The values of a conversation, of its tools' descriptions, and of the reference's answer."""

    def __init__(self, turns: Sequence[Turn], tools: Sequence[Tool], reference: str) -> None:
        self._readings: dict[str, set[Any]] = defaultdict(set)
        self._reference = mentions(reference)
        self._reference_text = reference.lower()
        # The numbers that may be amounts, and those that stand under a key such as `order_id`.
        self._amounts: set[float] = set()
        self._ids: set[float] = set()
        # For each thing that has ids, such as "order", those that the conversation gives it.
        self._ids_of: dict[str, set[float]] = defaultdict(set)
        for tool in tools:
            self._ids_of |= {thing: set() for key in tool.parameters.get("properties", ()) if (thing := _thing_of(key))}
        # For each quantity, such as "due", its values in the results of the last step that gave it.
        self._latest: dict[str, set[float]] = {}
        texts = [reference, *(dumps([tool.description, tool.parameters]) for tool in tools)]
        for text in texts:
            self._read(text)
        for turn in turns:
            self._read_turn(turn)
        self._read_quantities(turns)

    def _read_turn(self, turn: Turn) -> None:
        value = parsed(turn.content) if turn.role == "tool" else turn.content
        self._readings["number"] |= {len(turn.calls), *_lengths(value)}
        for key, field in fields([value, *(call.arguments for call in turn.calls)]):
            numbers = self._read(str(field))
            self._read(key)
            if (thing := _thing_of(key)) is not None:
                self._ids |= numbers
                self._ids_of[thing] |= numbers
            elif turn.role != "assistant" or key:
                self._amounts |= numbers
            if type(field) is int and 10**9 < field < 4 * 10**9:  # Seconds since 1970.
                self._read(datetime.fromtimestamp(field, UTC).isoformat())

    def _read(self, text: str) -> set[float]:
        """Takes the text's values in, and gives its plain numbers."""
        found = mentions(text)
        for mention in found:
            self._readings[mention.kind] |= mention.readings
            if mention.kind == "time":
                self._readings["number"] |= {minutes // 60 % 12 or 12 for minutes in mention.readings}
        self._readings["number"] |= {float(digits) for digits in re.findall(r"\d+", text)}
        self._readings["number"] |= {NUMBER_WORDS.index(word) for word in letter_words(text) if word in NUMBER_WORDS}
        return {number for mention in found if mention.kind == "number" for number in mention.readings}

    def _read_quantities(self, turns: Sequence[Turn]) -> None:
        step: dict[str, set[float]] = defaultdict(set)
        for turn in turns:
            if turn.role == "user":
                step = defaultdict(set)
            for key, field in fields(parsed(turn.content)) if turn.role == "tool" else ():
                names = [word for word in letter_words(key) if word not in _ID_WORDS]
                if type(field) in (int, float) and len(names) == 1:
                    step[_SYNONYMS.get(names[0], names[0])].add(abs(field))
            self._latest |= step

    def problems(self, answer: str) -> Iterator[tuple[Mention, str]]:
        """Each value of the answer that is not given for the thing that it speaks of, and why."""
        is_numbered = [found[1] for found in _LIST_NUMBER.finditer(answer)][:1] == ["1"]
        answer = (_LIST_NUMBER.sub(" ", answer) if is_numbered else answer).replace("24/7", " ")
        stated = mentions(answer)
        self._readings["number"] |= {0, 1} | self._derived(stated)
        for mention in stated:
            if not self._holds(mention):
                yield mention, "which the conversation does not give"
            elif other := self._replaced(mention, stated, answer):
                yield mention, f"where the reference has {other.text}"
            elif mention.kind == "date" and not self._weekday_fits(mention, answer):
                yield mention, "with the wrong day of the week"
            elif mention.kind == "number" and (why := self._misused(mention, stated, answer)):
                yield mention, why

    def _holds(self, mention: Mention) -> bool:
        known = self._readings[mention.kind]
        if mention.kind == "date":
            with_year = {each[1:] for each in known if each[0]}  # "12 June" does not then stand for any year's.
            exact = [each for each in known if each[0] or each[1:] not in with_year]
            return any(_same_date(one, other) for one in mention.readings for other in exact)
        if mention.kind == "number":
            pieces = {float(digits) for digits in re.findall(r"\d+", mention.text)}  # As in the date "2.3."
            is_date = any(pieces == {month, day} for _, month, day in self._readings["date"])
            return is_date or _is_near(mention, known)
        if mention.kind == "code" and (glued := re.fullmatch(r"[a-z]{3,}-?(\d+)", mention.text, re.IGNORECASE)):
            return bool(mention.readings & known) or float(glued[1]) in self._ids | self._amounts  # "EUR85"
        if mention.kind == "time" and not known:
            return any(minutes / 60 in self._readings["number"] for minutes in mention.readings)
        return bool(mention.readings & known)

    def _derived(self, stated: Sequence[Mention]) -> set[float]:
        """Cents as euros, shares as percentages, and sums, differences and products."""
        amounts = self._amounts
        found = {number * factor for number in amounts for factor in (100, 0.01)}
        if len(amounts) > _MOST_TO_COMBINE:
            amounts = amounts & {number for each in (*stated, *self._reference) for number in each.readings}
        if len(amounts) <= _MOST_TO_COMBINE:
            found |= {each for a, b in combinations(amounts, 2) for each in (a + b, abs(a - b), a * b)}
        return found | {sum(values) for values in self._latest.values()}

    def _replaced(self, mention: Mention, stated: Sequence[Mention], answer: str) -> Mention | None:
        """The reference's date or time, if the answer has none of those and this one in their place."""
        wanted = [each for each in self._reference if each.kind == mention.kind]
        if mention.kind not in ("date", "time") or "today" in _clause(answer, mention).lower():
            return None
        is_kept = any(agree(one, other) for one in wanted for other in stated)
        return wanted[0] if wanted and not is_kept else None

    def _weekday_fits(self, mention: Mention, answer: str) -> bool:
        before = [word for word in letter_words(answer[max(0, mention.start - 16) : mention.start]) if word != "the"]
        meant = [known for known in self._readings["date"] if any(_same_date(known, one) for one in mention.readings)]
        weekdays = {WEEKDAYS[day.weekday()] for day in calendar_days(meant)}
        return not (before and before[-1] in WEEKDAYS and weekdays) or before[-1] in weekdays

    def _misused(self, mention: Mention, stated: Sequence[Mention], answer: str) -> str | None:
        is_amount = _AMOUNT_BEFORE.search(answer[: mention.start][-24:]) or _AMOUNT_AFTER.match(answer, mention.end)
        if is_amount and mention.readings & self._ids and not _is_near(mention, self._amounts):
            return "as an amount, and it is an id"
        before = re.search(r"(\w+)( id| number| no\.)?[\s:#*]+$", answer[: mention.start][-40:].lower())
        owners = {thing for thing, ids in self._ids_of.items() if mention.readings & ids}
        is_anothers = before and before[1] in self._ids_of and owners and not owners & {before[1], ""}
        if before and is_anothers and before[0] + mention.text not in self._reference_text:
            return f'as the id of "{before[1]}", and it is that of "{min(owners)}"'
        clause = _clause(answer, mention)
        named = {_SYNONYMS.get(word, word) for word in letter_words(clause)} & self._latest.keys()
        if len(named) != 1 or sum(each.kind == "number" for each in mentions(clause)) > 1:
            return None
        if re.search(rf"\bbeen \w+ed (\w+ )?\W*{re.escape(mention.text)}", clause):
            return None  # As in "the balance has been lowered by 50".
        (name,) = named
        values = self._latest[name]
        told = [each for each in self._reference if each.kind == "number" and _is_near(each, values)]
        if any(_is_near(each, values) for each in stated if each.kind == "number"):
            return None
        if told:
            return f"for {name}, which is {told[0].text}"
        # The reference may tell a zero in words, as "nothing is due".
        is_now = re.search(rf"\b(is|are) (still )?\W*{re.escape(mention.text)}", clause)
        return f"for {name}, which is 0" if is_now and values == {0} else None


def _thing_of(key: str) -> str | None:
    """What an id is of: "order" for `order_id`, nothing for a bare `id`, and None for a key that is no id."""
    *others, last = letter_words(key) or [""]
    return "".join(others[-1:]) if last in _ID_WORDS else None


def _lengths(value: Any) -> Iterator[int]:
    if isinstance(value, list | dict):
        if isinstance(value, list):
            yield len(value)
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _lengths(inner)


def _clause(text: str, mention: Mention) -> str:
    return _CLAUSE_END.split(text[: mention.start])[-1] + _CLAUSE_END.split(text[mention.start :], maxsplit=1)[0]


def _is_near(mention: Mention, numbers: set[float]) -> bool:
    """Whether one of the numbers rounds to the mention."""
    decimals = re.search(r"[.,](\d+)$", mention.text)
    margin = 0.5 * 10 ** -len(decimals[1][:20]) if decimals else 0.5
    return any(abs(reading - number) <= margin for reading in mention.readings for number in numbers)


def _same_date(one: tuple[int | None, int, int], other: tuple[int | None, int, int]) -> bool:
    return one[1:] == other[1:] and (one[0] == other[0] or None in (one[0], other[0]))


def agree(one: Mention, other: Mention) -> bool:
    if one.kind == other.kind == "date":
        return any(_same_date(a, b) for a in one.readings for b in other.readings)
    return one.kind == other.kind and bool(one.readings & other.readings)
