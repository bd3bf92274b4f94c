"""Whether a variation is so like its seed that the rules must treat the two alike.

A small teacher misjudges rules often. The seeds are known to keep them, so they are the better evidence.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tooltune.datagen.assistant import course_of
from tooltune.datagen.synthesis.seeds import Action, Habit, actions_in, was_looked_up
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.synthesis.study import values_by_name
from tooltune.envs.reference import recorded_calls
from tooltune.tools.results import fields, parsed
from tooltune.trace import Call, Json, Trace, Turn

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TIME = re.compile(r"\d\d:\d\d")


class Likeness:
    """Of one seed. `counterparts` has the value that stands for each of the seed's, in the lookups so far."""

    def __init__(self, setting: Setting, seed: Trace) -> None:
        self.counterparts: dict[Any, Any] = {}
        self._seed = seed
        self._seeds = setting.seeds.traces
        self._ids = {name for each in setting.records for name in each.call.arguments}
        self._read_only = setting.toolbox.read_only
        self._categories = setting.categories
        self._limits = [*_ISO_DATE.findall(setting.system), *self._numbers_given()]

    def matches(self, old: Action, new: Action) -> bool:
        """Whether a lookup found a record of the same kind as the seed's."""
        if old.call.name != new.call.name or self._profile(old) != self._profile(new):
            return False
        pairs = [(value, new.call.arguments.get(name)) for name, value in old.call.arguments.items()]
        pairs += zip(*([value for _, value in fields(parsed(each.result))] for each in (old, new)), strict=True)
        for value, counterpart in pairs:
            if type(value) in (str, int, float):
                self.counterparts.setdefault(value, counterpart)
        return True

    def holds_for(self, actions: Sequence[Action]) -> bool:
        """Whether each lookup among them matches the seed's. A write may end in another way."""
        pairs = zip(actions_in(self._seed), actions, strict=False)
        return all(self.matches(old, new) for old, new in pairs if old.call.name in self._read_only)

    def vouches_for(self, call: Call, history: Sequence[Turn], actions: Sequence[Action]) -> bool:
        """Whether it is the seed's next call, about a like record, with as much told to the user first."""
        following = list(recorded_calls(self._seed))[len(actions) :][:1]
        if not following or not self.holds_for(actions) or not self._is_in_range(call.name, actions):
            return False
        [own] = following
        told = Habit.before(own.call, self._seed.turns[: own.step]).told
        is_same = call == Call(own.call.name, swapped_arguments(own.call, self.counterparts))
        return is_same and told <= Habit.before(call, history).told

    def _is_in_range(self, write: str, actions: Sequence[Action]) -> bool:
        """Whether each number, date and time of the last lookup lies between ones at which the seeds make the write.

        Then that record keeps any limit that theirs keep, however a rule words it.
        """
        making = [each for seed in self._seeds if write in course_of(seed) for each in actions_in(seed)]
        allowed = values_by_name([each for each in making if each.call.name in self._read_only])
        lookups = [each for each in actions if each.call.name in self._read_only]
        for name, values in values_by_name(lookups[-1:]).items():
            for is_of_kind in (_is_time,) if name in self._ids else (_is_time, _is_number):
                known: list[Any] = list(filter(is_of_kind, allowed.get(name, ())))
                if not all(known and min(known) <= each <= max(known) for each in filter(is_of_kind, values)):
                    return False
        return True

    def _numbers_given(self) -> list[Any]:
        """Those that the user gave for a write, such as a part payment. One that is also looked up is an id."""
        calls = list(recorded_calls(self._seed))
        ids = [value for each in calls if each.call.name in self._read_only for value in each.call.arguments.values()]
        return [
            value
            for each in calls
            for value in each.call.arguments.values()
            if _is_number(value) and value not in ids
            if not was_looked_up(value, self._seed.turns[: each.step])
        ]

    def _profile(self, action: Action) -> list[tuple[str, Any]]:
        return [
            (name, value if name in self._categories else (bool(value), self._sides(value)))
            for name, value in fields(parsed(action.result))
        ]

    def _sides(self, value: Any) -> list[int]:
        """On which side of each limit a date or a number lies."""
        if isinstance(value, str) and (day := _ISO_DATE.match(value)):
            value, limits = day[0], [each for each in self._limits if isinstance(each, str)]
        else:
            limits = [each for each in self._limits if _is_number(value) and _is_number(each)]
        return [(value > limit) - (value < limit) for limit in limits]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_time(value: Any) -> bool:
    """Whether it is a date or a time that sorts as text."""
    return isinstance(value, str) and bool(_ISO_DATE.match(value) or _TIME.match(value))


def swapped_arguments(call: Call, swaps: Mapping[Any, Any]) -> Json:
    return {
        name: swaps.get(value, value) if type(value) in (str, int, float) else value
        for name, value in call.arguments.items()
    }
