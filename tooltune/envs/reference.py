"""A trace as a task: what must happen in each user turn, and whether a call is one of the reference's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from tooltune.envs.scorers.steps import value_key
from tooltune.tools.results import fields, parsed
from tooltune.trace import Call, Json, Trace, Turn

_WITH_DIGITS = re.compile(r"\b[\w-]{0,40}\d[\w-]{0,40}\b")


@dataclass(frozen=True, eq=False)
class RecordedCall:
    """A call of the reference. `step` is the place of its turn in the trace, and `result` None if none was logged."""

    call: Call
    result: Turn | None
    step: int
    # A step of weight 0 is not asked of the model, but is not held against it.
    is_required: bool


@dataclass(frozen=True)
class UserTurn:
    """`given` is replayed to the model, up to its first reply. `answer` is None if the reference ends on calls."""

    given: tuple[Turn, ...]
    calls: tuple[RecordedCall, ...]
    answer: Turn | None


def recorded_calls(trace: Trace) -> list[RecordedCall]:
    found = []
    for step, turn in enumerate(trace.turns):
        results = list(takewhile(lambda later: later.role == "tool", trace.turns[step + 1 :])) if turn.calls else []
        for number, call in enumerate(turn.calls):
            found.append(RecordedCall(call, results[number] if number < len(results) else None, step, turn.is_target))
    return found


def user_turns(trace: Trace) -> list[UserTurn]:
    """Turns in which the trace has no target are history, and are given with the next."""
    calls = recorded_calls(trace)
    found = []
    start = 0
    for first in trace.targets:
        if first < start:
            continue
        end = first
        while end < len(trace.turns) and trace.turns[end].role in ("assistant", "tool"):
            end += 1
        last = trace.turns[end - 1]
        answer = last if last.role == "assistant" and not last.calls else None
        own_calls = tuple(each for each in calls if first <= each.step < end)
        found.append(UserTurn(trace.turns[start:first], own_calls, answer))
        start = end
    return found


class Matcher:
    """Tells whether a call is the same as a recorded one, within one attempt.

    Real tools may answer otherwise than they did in the trace, as with the id of something new. Where the reference
    passed a recorded value on, the model must pass on the value that it was given in its place.
    """

    def __init__(self, trace: Trace) -> None:
        self._defaults = {tool.name: tool.defaults for tool in trace.tools}
        self._free = set(trace.free_arguments)
        self._said = "\n".join(turn.content for turn in trace.turns if turn.role in ("system", "user"))
        # For each recorded value, the keys under which real results had another, and that other.
        self._stand_ins: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._confirmed: set[str] = set()

    @property
    def results_differ(self) -> bool:
        """Whether any real result so far has had other values than the recorded one."""
        return bool(self._stand_ins)

    def find(self, call: Call, among: Sequence[RecordedCall]) -> RecordedCall | None:
        return next((each for each in among if self._same_call(call, each.call)), None)

    def learn(self, recorded: str, real: str) -> None:
        """Notes which values of a real result stand where others stood in the recorded one."""
        still_there = {(key, str(value)) for key, value in fields(parsed(real))}
        self._confirmed |= {value for _, value in still_there}
        for key, then, now in _paired_values(parsed(recorded), parsed(real)):
            if value_key(then) != value_key(now) and (key, str(then)) not in still_there:  # Or a list is reordered.
                self._stand_ins[str(then)].append((key, str(now)))

    def as_it_would_be(self, answer: str) -> str:
        """A reference's answer, with the real results' values in place of the recorded ones."""
        if not self._stand_ins:
            return answer
        return _whole(*self._stand_ins).sub(lambda found: self._stand_ins[found[0]][-1][1], answer)

    def differing(self, call: Call, wanted: Call) -> tuple[Json, Json]:
        """The arguments of each that the other does not have alike. One that is left out has its default."""
        given = self._with_defaults(call)
        right = self._with_defaults(wanted)
        alike = {key for key in given.keys() & right.keys() if self._same_value(key, given[key], right[key])}
        for key in given.keys() | right.keys():
            is_missing = key in wanted.arguments and key not in call.arguments
            if f"{call.name}.{key}" in self._free and not is_missing:
                alike.add(key)
        return _without(call.arguments, alike), _without(wanted.arguments, alike)

    def _same_call(self, call: Call, wanted: Call) -> bool:
        return call.name == wanted.name and self.differing(call, wanted) == ({}, {})

    def _with_defaults(self, call: Call) -> Json:
        return self._defaults.get(call.name, {}) | call.arguments

    def _same_value(self, key: str, given: Any, right: Any) -> bool:
        if isinstance(given, dict) and isinstance(right, dict):
            return given.keys() == right.keys() and all(
                self._same_value(name, given[name], right[name]) for name in right
            )
        if isinstance(given, list) and isinstance(right, list):
            return len(given) == len(right) and all(map(partial(self._same_value, key), given, right))
        is_equal = value_key(given) == value_key(right)
        stand_ins = self._stand_ins.get(str(right), [])
        by_name = [now for name, now in stand_ins if name and (name in key or key in name)]
        # The ticket 7 of a result is not the 7 items that the user asked for.
        if not stand_ins or (not by_name and _whole(str(right)).search(self._said)):
            return is_equal
        if is_equal:
            return not by_name and str(right) in self._confirmed
        return type(given) is type(right) and str(given) in (by_name or [now for _, now in stand_ins])


def _whole(*values: str) -> re.Pattern[str]:
    """Finds these values where they are not part of a longer word or number."""
    return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, sorted(values, key=len, reverse=True)))})(?!\w)")


def _without(arguments: Json, keys: set[str]) -> Json:
    return {key: value for key, value in arguments.items() if key not in keys}


def _paired_values(then: Any, now: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The texts and numbers that stand at the same place in both, with their key."""
    if isinstance(then, dict) and isinstance(now, dict):
        for name in (name for name in then if name in now):
            yield from _paired_values(then[name], now[name], str(name))
    elif isinstance(then, list) and isinstance(now, list):
        for pair in zip(then, now, strict=False):
            yield from _paired_values(pair[0], pair[1], key)
    elif type(then) in (str, int, float) and type(now) in (str, int, float) and then != "":
        yield key, then, now
        ids_then, ids_now = _WITH_DIGITS.findall(str(then)), _WITH_DIGITS.findall(str(now))
        if " " in str(then) and len(ids_then) == len(ids_now):  # A sentence, such as "Opened ticket 7."
            yield from (("", *pair) for pair in zip(ids_then, ids_now, strict=True))
