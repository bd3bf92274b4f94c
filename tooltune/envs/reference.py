"""A trace as a task: what must happen in each user turn, and whether a call is one of the reference's."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tooltune.envs.scorers.steps import value_key
from tooltune.trace import Call, Json, Trace, Turn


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
    passed a recorded value on, the model may pass on the value that it was given in its place.
    """

    def __init__(self, trace: Trace) -> None:
        self._schemas = {tool.name: tool.parameters.get("properties", {}) for tool in trace.tools}
        self._free = set(trace.free_arguments)
        self._stand_ins: dict[str, set[str]] = defaultdict(set)

    @property
    def results_differ(self) -> bool:
        """Whether any real result so far has had other values than the recorded one."""
        return bool(self._stand_ins)

    def find(self, call: Call, among: Sequence[RecordedCall]) -> RecordedCall | None:
        return next((each for each in among if self._same_call(call, each.call)), None)

    def learn(self, recorded: str, real: str) -> None:
        """Notes which values of a real result stand where others stood in the recorded one."""
        for then, now in _paired_values(_read(recorded), _read(real)):
            if value_key(then) != value_key(now):
                self._stand_ins[str(then)].add(str(now))

    def differing(self, call: Call, wanted: Call) -> tuple[Json, Json]:
        """The arguments of each that the other does not have alike. One that is left out has its default."""
        given = self._with_defaults(call)
        right = self._with_defaults(wanted)
        alike = {key for key in given.keys() & right.keys() if self._same_value(given[key], right[key])}
        for key in given.keys() | right.keys():
            is_missing = key in wanted.arguments and key not in call.arguments
            if f"{call.name}.{key}" in self._free and not is_missing:
                alike.add(key)
        return _without(call.arguments, alike), _without(wanted.arguments, alike)

    def _same_call(self, call: Call, wanted: Call) -> bool:
        return call.name == wanted.name and self.differing(call, wanted) == ({}, {})

    def _with_defaults(self, call: Call) -> Json:
        schemas = self._schemas.get(call.name, {}).items()
        defaults = {key: each["default"] for key, each in schemas if isinstance(each, dict) and "default" in each}
        return defaults | call.arguments

    def _same_value(self, given: Any, right: Any) -> bool:
        if isinstance(given, dict) and isinstance(right, dict):
            return given.keys() == right.keys() and all(self._same_value(given[key], right[key]) for key in right)
        if isinstance(given, list) and isinstance(right, list):
            return len(given) == len(right) and all(map(self._same_value, given, right))
        stands_in = type(given) is type(right) and str(given) in self._stand_ins.get(str(right), ())
        return stands_in or value_key(given) == value_key(right)


def _without(arguments: Json, keys: set[str]) -> Json:
    return {key: value for key, value in arguments.items() if key not in keys}


def _read(result: str) -> Any:
    try:
        return json.loads(result)
    except (ValueError, RecursionError):
        return result


def _paired_values(then: Any, now: Any) -> Iterator[tuple[Any, Any]]:
    """The texts and numbers that stand at the same place in both."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then.keys() & now.keys():
            yield from _paired_values(then[key], now[key])
    elif isinstance(then, list) and isinstance(now, list):
        for pair in zip(then, now, strict=False):
            yield from _paired_values(*pair)
    elif type(then) in (str, int, float) and type(now) in (str, int, float):
        yield then, now
