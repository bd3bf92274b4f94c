"""Changes a trace's text: redacts credentials, and replaces halves of surrogate pairs, which no tokenizer takes."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tooltune.data_prep import credentials
from tooltune.data_prep.ledger import Draft
from tooltune.data_prep.repair import repaired_turn
from tooltune.messages.faults import BadRecord
from tooltune.trace import Call, Json, Tool, Trace, Turn

log = logging.getLogger(__name__)

REDACTED = "REDACTED_KEY"

_SAMPLE_KEYWORDS = ("examples", "example", "example_value", "default", "const", "enum")
_HALF_PAIR = re.compile("[\ud800-\udfff]")


class Scrubber:
    def __init__(self, redacts: bool) -> None:
        self._redacts = redacts
        # For each redacted trace, the different traces that became it.
        self._originals: dict[bytes, dict[bytes, int]] = {}

    def scrub(self, draft: Draft) -> None:
        strings: list[str] = []
        objects: list[Json] = []
        _collect(_texts_of(draft.trace), strings, objects)
        text = "\n".join(strings)
        if not text.isascii() and _HALF_PAIR.search(text):
            draft.trace = _rewritten(draft.trace, _whole_characters)
            draft.note("broken_character_replaced")
        if self._redacts:
            names = set(filter(self.is_credential_name, set().union(*objects)))
            named = [each[name] for each in objects for name in names & each.keys()] if names else []
            self.redact(draft, text, named)

    def is_credential_name(self, name: str) -> bool:
        return credentials.is_credential_name(name)

    def redact(self, draft: Draft, text: str, named: list[object]) -> None:
        """`text` is all the trace's text, and `named` the values that stand under a name such as `api_key`."""
        keys = credentials.in_text(text)
        keys.update(filter(credentials.looks_random, strings_in(named, _SAMPLE_KEYWORDS)))
        if keys:
            self._replace(draft, sorted(keys, key=lambda key: (text.find(key), key)))

    def _replace(self, draft: Draft, keys: list[str]) -> None:
        """A call that was valid stays valid: if its schema refuses the placeholder, a stand-in of its shape is used."""
        trace = draft.trace
        first = self._first_number(trace, keys)
        sound = _sound_steps(trace)
        for substitute in (_placeholder, credentials.stand_in):
            redacted = without(trace, {key: substitute(key, first + place) for place, key in enumerate(keys)})
            if _sound_steps(redacted) >= sound:
                if redacted != trace:
                    draft.trace = redacted
                    draft.note("api_key_redacted")
                return
        draft.note("api_key_left")
        log.warning("%s holds a likely API key that its tool's schema allows no stand-in for. It is left in.", trace.id)

    def _first_number(self, trace: Trace, keys: list[str]) -> int:
        """Traces that differ only in their keys get different numbers, so that they do not become duplicates."""
        blanked = without(trace, dict.fromkeys(keys, REDACTED))
        alike = self._originals.setdefault(_hash((blanked.tools, blanked.turns)), {})
        return 1 + len(keys) * alike.setdefault(_hash((trace.tools, trace.turns)), len(alike))


def _hash(value: object) -> bytes:
    return hashlib.sha1(repr(value).encode(), usedforsecurity=False).digest()


def _placeholder(key: str, number: int) -> str:
    return REDACTED if number == 1 else f"{REDACTED}_{number}"


def _sound_steps(trace: Trace) -> set[int]:
    sound = set()
    for index in trace.targets:
        try:
            repaired_turn(trace.turns[index], {tool.name: tool for tool in trace.tools}, set())
        except BadRecord:
            continue
        sound.add(index)
    return sound


def _texts_of(trace: Trace) -> list[Any]:
    tools = [(tool.name, tool.description, tool.schema) for tool in trace.tools]
    turns = (*trace.turns, trace.rejected) if trace.rejected else trace.turns
    calls = [(call.name, call.arguments) for turn in turns for call in turn.calls]
    return [trace.id, tools, [(turn.content, turn.thought) for turn in turns], calls]


def _collect(values: Iterable[Any], strings: list[str], objects: list[Json]) -> None:
    """Gathers every string, keys too, and every object."""
    for value in values:
        if type(value) is str:
            strings.append(value)
        elif type(value) is dict:
            strings += value
            objects.append(value)
            _collect(value.values(), strings, objects)
        elif type(value) in (list, tuple):
            _collect(value, strings, objects)


def strings_in(named: list[object], keywords: tuple[str, ...]) -> list[str]:
    """Under a credential's name stands its value, or a schema that has samples of it under these keywords."""
    values = [[each.get(keyword) for keyword in keywords] if type(each) is dict else each for each in named]
    strings: list[str] = []
    _collect(values, strings, [])
    return strings


def _whole_characters(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def without(trace: Trace, substitutes: dict[str, str]) -> Trace:
    """The trace with each key replaced by its substitute, wherever it stands."""
    pattern = re.compile("|".join(map(re.escape, sorted(substitutes, key=len, reverse=True))))
    return _rewritten(trace, lambda text: pattern.sub(lambda match: substitutes[match[0]], text))


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _rewritten(trace: Trace, change: Callable[[str], str]) -> Trace:
    tools = [
        Tool(*_mapped([tool.name, tool.description, tool.parameters, tool.written], change)) for tool in trace.tools
    ]
    turns = tuple(_rewritten_turn(turn, change) for turn in trace.turns)
    rejected = trace.rejected and _rewritten_turn(trace.rejected, change)
    return replace(trace, id=change(trace.id), tools=tuple(tools), turns=turns, rejected=rejected)


def _rewritten_turn(turn: Turn, change: Callable[[str], str]) -> Turn:
    calls = tuple(Call(change(call.name), _mapped(call.arguments, change)) for call in turn.calls)
    return replace(turn, content=change(turn.content), thought=change(turn.thought), calls=calls)
