"""Finds the values that a text mentions: addresses, dates, times, codes and numbers, however they are spelled."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["address", "date", "time", "code", "number"]

# In English, German, French, Spanish, Italian, Portuguese and Dutch. In other languages, a day counts as a number.
_MONTH_NAMES = [
    "january jan januar jänner janvier janv enero gennaio janeiro januari",
    "february feb februar février févr febrero febbraio fevereiro februari",
    "march mar märz mars marzo março maart",
    "april apr avril abril aprile",
    "may mai mayo maggio maio mei",
    "june jun juni juin junio giugno junho",
    "july jul juli juillet julio luglio julho",
    "august aug août agosto augustus",
    "september sept sep septembre septiembre settembre setembro",
    "october oct oktober okt octobre octubre ottobre outubro",
    "november nov novembre noviembre novembro",
    "december dec dezember dez décembre diciembre dicembre dezembro",
]
_MONTHS = {name: number for number, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}
_MONTH = rf"(?P<month>{'|'.join(sorted(_MONTHS, key=len, reverse=True))})\b"
# Chinese, Japanese and Korean go on after an address with no space.
_ASIAN = r"\u3000-\u30ff\u3400-\u9fff\uac00-\ud7af\uff00-\uffef"
_LETTER = rf"[^\W{_ASIAN}]"
_LINK = rf"https?://[^\s<>\"')\]{_ASIAN}]*(?:{_LETTER}|/)"
_LABEL = rf"(?:{_LETTER}|-)+"
_EMAIL = rf"(?<!{_LETTER}|[.+-])(?:{_LETTER}|[.+-]){{1,64}}@{_LABEL}(?:\.{_LABEL})+"
_DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th|er|º)?"
_YEAR = r"(?:\.?,?\s(?:de\s)?(?P<year>(?:19|20)\d\d)\b)?"
_HALF = r"(?P<half>[ap])\.?m\b"


@dataclass(frozen=True)
class Mention:
    """`readings` are what it may mean: 3/4 is either of two dates, and 1.500 either of two numbers.

    A date is (year or None, month, day), a time is minutes since midnight, and a code or an address is folded text.
    """

    kind: Kind
    text: str
    start: int
    readings: frozenset[Any]

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def _named_date(found: re.Match[str]) -> set[Any]:
    month = _MONTHS.get(found["month"].lower())
    is_verb = found["month"] == "may"
    return {(found["year"] and int(found["year"]), month, int(found["day"]))} if month and not is_verb else set()


def _iso_date(found: re.Match[str]) -> set[Any]:
    return {(int(found[1]), int(found[2]), int(found[3]))}


def _cjk_date(found: re.Match[str]) -> set[Any]:
    return {(found[1] and int(found[1]), int(found[2]), int(found[3]))}


def _numeric_date(found: re.Match[str]) -> set[Any]:
    first, second, year = int(found[1]), int(found[2]), int(found[3])
    year += 2000 * (year < 100)
    return {(year, month, day) for month, day in ((first, second), (second, first)) if 0 < month <= 12 and day <= 31}


def _time(found: re.Match[str]) -> set[Any]:
    parts = found.groupdict()
    hour, minute = int(parts["hour"]), int(parts.get("minute") or 0)
    if parts.get("half"):
        hours = {hour % 12 + 12 * (parts["half"].lower() == "p")}
    else:
        hours = {hour, hour + 12} if 0 < hour < 12 and not parts["hour"].startswith("0") else {hour}
    return {60 * each + minute for each in hours if each <= 24 and minute < 60}


def _folded(found: re.Match[str]) -> set[Any]:
    return {re.sub(r"[-_/]", "", found[0]).lower()}


def _number(found: re.Match[str]) -> set[Any]:
    digits = re.sub(r"[\s']", "", found[0])
    spellings = [digits.replace(",", ""), digits.replace(".", "").replace(",", ".")]
    if "," not in digits and not re.fullmatch(r"\d{1,3}(\.\d{3})+", digits):
        del spellings[1]
    return {float(each) for each in spellings if each.count(".") < 2}


# In the order in which they claim their text.
_PATTERNS: list[tuple[Kind, str, Callable[[re.Match[str]], set[Any]]]] = [
    ("address", f"{_LINK}|{_EMAIL}", _folded),
    ("date", r"(?<!\d)(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:T|(?!\d))", _iso_date),
    ("date", r"(?<!\d)(?:(\d{4})\s?[年년]\s?)?(\d\d?)\s?[月월]\s?(\d\d?)\s?[日号일]", _cjk_date),
    ("date", r"(?<![\d.])(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\.?\d)", _numeric_date),
    ("date", rf"(?<![\w:.]){_DAY}\.?\s(?:of\s|de\s)?{_MONTH}{_YEAR}", _named_date),
    ("date", rf"\b{_MONTH}\.?\s(?:the\s)?{_DAY}\b(?!:\d){_YEAR}", _named_date),
    ("time", rf"(?<![\d:])(?P<hour>\d\d?)[:h](?P<minute>\d\d)(?::\d\d)?(?!\d)(?:\s?{_HALF})?", _time),
    ("time", rf"(?<![\d.,])(?P<hour>\d\d?)(?:\.(?P<minute>\d\d))?\s?(?:{_HALF}|o'clock|uhr\b)", _time),
    ("time", r"(?<![\d.,])(?P<hour>\d\d?)\s?[時时点시](?![間间간半])(?:(?P<minute>\d\d?)[分분])?", _time),
    ("code", r"(?<![a-z\d_-])[a-z]{1,20}[-_]?\d[a-z\d]*(?:[-_][a-z]*\d[a-z\d]*)*", _folded),
    ("number", r"(?<!\d)\d{1,3}(?:[,.'\u202f\xa0]\d{3})+(?:[.,]\d+)?(?!\d)|\d+(?:[.,]\d+)?", _number),
]
_COMPILED = [(kind, re.compile(pattern, re.IGNORECASE), read) for kind, pattern, read in _PATTERNS]


def mentions(text: str) -> list[Mention]:
    """In the order of the text."""
    return sorted(_claimed(text), key=lambda mention: mention.start)


def _claimed(written: str) -> Iterator[Mention]:
    text = re.sub("[\u2010\u2011]", "-", written)  # Some models write codes and dates with non-breaking hyphens.
    for kind, pattern, read in _COMPILED:
        pieces, end = [], 0
        for found in pattern.finditer(text):
            if readings := read(found):
                yield Mention(kind, written[found.start() : found.end()], found.start(), frozenset(readings))
                pieces += [text[end : found.start()], "\0" * len(found[0])]
                end = found.end()
        text = "".join(pieces) + text[end:]
