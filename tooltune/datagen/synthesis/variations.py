"""Variations: scenarios that replay a seed's user with other values.

A small teacher's own users repeat the tools' descriptions. The seeds show what real users ask for, and how.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

from tooltune.datagen.assistant import course_of
from tooltune.datagen.checks import choices_for
from tooltune.datagen.synthesis.scenarios import Beat, Kind, Scenario
from tooltune.datagen.synthesis.seeds import Action, actions_in, has_failed, was_looked_up
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.synthesis.study import values_by_name
from tooltune.datagen.synthesis.values import Values
from tooltune.envs.reference import UserTurn, recorded_calls, user_turns
from tooltune.envs.scorers.mentions import mentions
from tooltune.envs.scorers.outcomes import QUESTION_MARKS
from tooltune.tools.results import fields, parsed
from tooltune.trace import Call, Json, Trace
from tooltune.utils.files import dumps

# Or the few seeds that have endless values would fill the data.
_MOST_OF_A_SEED = 10
_DRAWS = 24


class Variations:
    def __init__(self, setting: Setting, values: Values) -> None:
        self._setting = setting
        self._values = values
        self._drawn: set[tuple[str, ...]] = set()
        self._records = {_key(each.call.name, each.call.arguments): each for each in setting.records}
        self._categories = _categories(setting)
        seeds = [each for each in setting.seeds.traces if setting.language.is_the_seeds and _can_vary(each, setting)]
        self._uses = dict.fromkeys(range(len(seeds)), 0)
        self._seeds = seeds

    def draw(self, rng: Random) -> Scenario | None:
        """Of the seed that has been used least. None when no seed has anything new to give."""
        while self._uses:
            number = min(rng.sample(list(self._uses), len(self._uses)), key=self._uses.__getitem__)
            scenario = self._vary(self._seeds[number], rng) if self._uses[number] < _MOST_OF_A_SEED else None
            if scenario:
                self._uses[number] += 1
                return scenario
            del self._uses[number]
        return None

    def _vary(self, seed: Trace, rng: Random) -> Scenario | None:
        turns = user_turns(seed)
        for swaps in self._swaps(seed, rng):
            messages = tuple(swapped(turn.given[-1].content, swaps) for turn in turns)
            if messages not in self._drawn:
                self._drawn.add(messages)
                beats = tuple(
                    self._beat(turn, message, is_last=turn is turns[-1])
                    for turn, message in zip(turns, messages, strict=True)
                )
                failing = [each.call.name for each in actions_in(seed) if each.failed]
                tool = next(iter([*failing, *reversed(course_of(seed))]), None)
                return Scenario(Kind.VARIATION, "", beats, tool=tool, wanted=self._wanted(seed, swaps), model=seed)
        return None

    def _beat(self, turn: UserTurn, message: str, is_last: bool) -> Beat:
        calls = tuple(each.call.name for each in turn.calls)
        others = tuple(name for name in self._setting.toolbox.tools if name not in calls)
        fails = any(has_failed(each.result) for each in turn.calls)
        asks = not is_last and turn.answer is not None and is_question(turn.answer.content)
        return Beat("", calls, others, fails=fails, asks=asks, words=message)

    def _wanted(self, seed: Trace, swaps: Mapping[Any, Any]) -> tuple[Call, ...]:
        """The seed's calls, less what a lookup gave and what the assistant worded itself."""
        wanted = []
        for each in recorded_calls(seed):
            tool = self._setting.toolbox.tools[each.call.name]
            arguments = {
                name: _swapped_value(value, swaps)
                for name, value in each.call.arguments.items()
                if isinstance(value, str | int | float) and not was_looked_up(value, seed.turns[: each.step])
                if not isinstance(value, str) or value in swaps or mentions(value) or choices_for(tool, name)
            }
            wanted.append(Call(tool.name, arguments))
        return tuple(wanted)

    def _swaps(self, seed: Trace, rng: Random) -> Iterator[dict[Any, Any]]:
        """New values for those that the user spelt out, and at last none. Only its own are known to give an error."""
        said = " ".join(turn.content for turn in seed.turns if turn.role == "user")
        slots = {
            value: (self._setting.toolbox.tools[each.call.name], name)
            for each in recorded_calls(seed)
            for name, value in each.call.arguments.items()
            if type(value) in (str, int) and _spelling(value).search(said)
            if not was_looked_up(value, seed.turns[: each.step])
        }
        for _ in range(0 if any(each.failed for each in actions_in(seed)) else _DRAWS):
            drawn = {old: self._values.known(*slot, rng) for old, slot in slots.items()}
            swaps = {old: old if new is None else new for old, new in drawn.items()}
            if len(set(swaps.values())) == len(swaps) and self._is_like(seed, swaps):
                yield swaps
        yield {}

    def _is_like(self, seed: Trace, swaps: Mapping[Any, Any]) -> bool:
        """Where there are rules, a record of another kind may need another course."""
        known = dict(swaps)
        for action in actions_in(seed) if self._setting.rules else ():
            if action.call.name not in self._setting.toolbox.read_only:
                continue
            arguments = {name: _swapped_value(value, known) for name, value in action.call.arguments.items()}
            other = self._records.get(_key(action.call.name, arguments))
            if other is None or self._profile(other) != self._profile(action):
                return False
            for (_, old), (_, new) in zip(fields(parsed(action.result)), fields(parsed(other.result)), strict=True):
                known.setdefault(old, new)
        return True

    def _profile(self, action: Action) -> list[tuple[str, Any]]:
        return [
            (name, value if name in self._categories else bool(value)) for name, value in fields(parsed(action.result))
        ]


def _can_vary(seed: Trace, setting: Setting) -> bool:
    """Each reply must be one to learn from, under the rules that hold now."""
    has_these_rules = not setting.rules or [turn.content for turn in seed.system] == [setting.system]
    is_whole = all(turn.is_target for turn in seed.turns if turn.role == "assistant")
    requests = [[turn.role for turn in each.given if turn.role != "system"] for each in user_turns(seed)]
    return has_these_rules and is_whole and bool(requests) and all(each == ["user"] for each in requests)


def _categories(setting: Setting) -> set[str]:
    """The keys of results that hold one of a few words, as a status or a type does."""
    counts = Counter(name for each in setting.records for name, _ in fields(parsed(each.result)))
    return {
        name
        for name, values in values_by_name(setting.records).items()
        if 2 * len(values) <= counts[name] + 2 and not any(mentions(str(value)) for value in values)
    }


def _key(tool: str, arguments: Json) -> str:
    return dumps([tool, sorted(arguments.items())])


def _swapped_value(value: Any, swaps: Mapping[Any, Any]) -> Any:
    return swaps.get(value, value) if type(value) in (str, int) else value


def _spelling(value: Any) -> re.Pattern[str]:
    return re.compile(
        rf"(?<![A-Za-z0-9]){re.escape(str(value))}(?![A-Za-z0-9])" if str(value) else "(?!)", re.IGNORECASE
    )


def swapped(text: str, swaps: Mapping[Any, Any]) -> str:
    """The text with each key's value in its place. It takes one pass, so that no new value is swapped in turn."""
    new = {str(old).lower(): str(value) for old, value in swaps.items()}
    pattern = "|".join(_spelling(old).pattern for old in sorted(new, key=len, reverse=True))
    return re.sub(pattern, lambda old: new.get(old[0].lower(), old[0]), text, flags=re.IGNORECASE) if new else text


def is_question(text: str) -> bool:
    return any(mark in text for mark in QUESTION_MARKS)
