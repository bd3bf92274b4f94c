"""How words and values are found in a text. The word lists are English."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tooltune.utils.files import dumps

# Words that any request or answer may have, since they name no task and no fact.
_COMMON = """
    a about above actually after again all already alright also am an and another any anything are as at be because
    been before being both but by can cannot could d did didn do does doesn don done each else for from had has hasn
    have haven he her here him his how i if in into is isn it its just ll m may me might mine more much must my myself
    no not now of off oh ok okay on once one only or other our ours out over re s same shall she should so some
    something such t than that the their them then there these they this those through to too two under until up us ve
    very via was wasn we well were what when where whether which while who whom whose why will with within without won
    would yes yet you your
    able afternoon ahead appreciate assist assistance called chance cheers currently current day evening favor fine
    get give go going good got great grateful hello help hey hi hoping kindly know let like look mind minute moment
    morning named need new next please pls possible quick quickly really right see sorry sure take tell thank thanks
    thing think titled today try use want way wondering work
"""
_LINE = re.compile(r"^[ \t]*([A-Za-z][\w ]{0,30}):[ \t]+['\"]?(\S.{0,80}?)['\"]?[ \t]*$", re.MULTILINE)
_ACKNOWLEDGEMENTS = {"ok", "success", "successful", "done", "true"}
# A result with more values than this is summed up, and need not be repeated.
_FEW_VALUES = 4
_TOKEN = re.compile(r"[\w/~][\w@./~-]*\w|\w")


def spoken(name: str) -> str:
    """`ticketId` and `ticket_id` as "ticket id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def _stem(word: str) -> str:
    """Rough, but the same for close, closes, closed and closing, and for cancel and cancelled."""
    stem = re.sub(r"(?<=\w{3})(ing|ed|es|(?<![su])s)$", "", re.sub(r"ie[sd]$", "y", word))
    return re.sub(r"(?<=\w{3})e$|(?<=(\w))\1$", "", stem)


_COMMON_STEMS = frozenset(map(_stem, _COMMON.split()))


def stems(text: str) -> set[str]:
    return set(map(_stem, spoken(text).split()))


def telling(text: str) -> set[str]:
    """The stems of the words that say something."""
    return stems(text) - _COMMON_STEMS


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value)


def pattern_of(value: Any) -> re.Pattern[str]:
    """Matches the value where it stands whole, in any case: 42 is not in 142, 4.2 or A-42."""
    return re.compile(rf"(?<![\w@/-])(?<!\w\.){re.escape(as_text(value))}(?![\w@/]|[.-]\w)", re.IGNORECASE)


def mentions(text: str, value: Any) -> bool:
    return bool(pattern_of(value).search(text))


def without(text: str, values: list[Any]) -> str:
    for value in sorted(values, key=lambda each: -len(as_text(each))):
        text = pattern_of(value).sub(" ", text)
    return text


def swapped(text: str, swaps: dict[str, Any]) -> str:
    """All at once, so that a new value is never taken for an old one."""
    if not swaps:
        return text
    by_text = {old.lower(): as_text(new) for old, new in swaps.items()}
    longest_first = sorted(swaps, key=len, reverse=True)
    anywhere = re.compile("|".join(pattern_of(old).pattern for old in longest_first), re.IGNORECASE)
    return anywhere.sub(lambda match: by_text.get(match[0].lower(), match[0]), text)


def tokens(text: str) -> list[str]:
    """Words, with addresses, paths and ids kept whole."""
    return _TOKEN.findall(text)


def identifiers(text: str) -> list[str]:
    """Numbers, ids, addresses and paths: what nobody could say without having been told."""
    return [token for token in tokens(text) if re.search(r"[\d@/]|\w\w\.\w\w", token)]


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each text, number and flag in a JSON value, with the key that is nearest above it."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from leaves(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, key)
    elif value is not None and value != "":
        yield key, value


def fields(result: str) -> list[tuple[str, Any]]:
    """The named values of a tool's result, which is JSON, or text with lines such as `Author: Ada`."""
    try:
        return list(leaves(json.loads(result)))
    except (ValueError, RecursionError):
        return _LINE.findall(result)


def looks_like_json(result: str) -> bool:
    return result.lstrip().startswith(("{", "["))


def to_repeat(result: str) -> list[str]:
    """The values of a brief JSON result, which an answer must give as they are."""
    values = [as_text(value) for _, value in fields(result) if not isinstance(value, bool)]
    news = [value for value in values if value.casefold() not in _ACKNOWLEDGEMENTS]
    is_brief = looks_like_json(result) and len(news) <= _FEW_VALUES
    return [value for value in news if " " not in value] if is_brief else []
