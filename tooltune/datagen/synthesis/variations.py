"""Variations: scenarios that replay a seed's user with other values.

A small teacher's own users repeat the tools' descriptions. The seeds show what real users ask for, and how.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from tooltune.datagen.assistant import course_of
from tooltune.datagen.checks import choices_for
from tooltune.datagen.synthesis.likeness import Likeness, swapped_arguments
from tooltune.datagen.synthesis.scenarios import Beat, Kind, Scenario, Wish
from tooltune.datagen.synthesis.seeds import actions_in, has_failed, was_looked_up
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.synthesis.values import Values
from tooltune.envs.reference import UserTurn, recorded_calls, user_turns
from tooltune.envs.scorers.mentions import mentions
from tooltune.envs.scorers.outcomes import QUESTION_MARKS
from tooltune.trace import Call, Json, Tool, Trace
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
        self._rewordings: Counter[int] = Counter()
        seeds = [each for each in setting.seeds.traces if can_vary(each, setting)]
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

    def reworded(self, seeds: Sequence[Trace], rng: Random) -> Scenario:
        """Of the one that has been reworded least, with a paraphrase for its first message."""
        number = min(map(self._seeds.index, rng.sample(seeds, len(seeds))), key=self._rewordings.__getitem__)
        seed = self._seeds[number]
        swaps = next(self._swaps(seed, rng))
        scenario = self._scenario(seed, swaps)
        request = user_turns(seed)[0].given[-1].content
        said = {name: old for old, (_, name) in self._slots(seed).items() if _spelling(old).search(request)}
        template = swapped(request, {old: f"<{name}>" for name, old in said.items()})
        values = {name: swaps.get(old, old) for name, old in said.items()}
        first, *rest = scenario.beats
        wish = Wish(template, values, self._rewordings[number], is_message=True)
        self._rewordings[number] += 1
        return replace(scenario, beats=(replace(first, wish=wish), *rest))

    def _vary(self, seed: Trace, rng: Random) -> Scenario | None:
        for swaps in self._swaps(seed, rng):
            scenario = self._scenario(seed, swaps)
            if (messages := tuple(beat.words for beat in scenario.beats)) not in self._drawn:
                self._drawn.add(messages)
                return scenario
        return None

    def _scenario(self, seed: Trace, swaps: Mapping[Any, Any]) -> Scenario:
        turns = user_turns(seed)
        beats = tuple(self._beat(each, swapped(each.given[-1].content, swaps), each is turns[-1]) for each in turns)
        failing = [each.call.name for each in actions_in(seed) if each.failed]
        tool = next(iter([*failing, *reversed(course_of(seed))]), None)
        return Scenario(Kind.VARIATION, "", beats, tool=tool, wanted=self._wanted(seed, swaps), model=seed)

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
            new = swapped_arguments(each.call, swaps)
            arguments = {
                name: new[name]
                for name, value in each.call.arguments.items()
                if isinstance(value, str | int | float) and not was_looked_up(value, seed.turns[: each.step])
                if not isinstance(value, str) or value in swaps or mentions(value) or choices_for(tool, name)
            }
            wanted.append(Call(tool.name, arguments))
        return tuple(wanted)

    def _slots(self, seed: Trace) -> dict[Any, tuple[Tool, str]]:
        """The values that the user spelt out, each with the tool and the argument that takes it."""
        said = " ".join(turn.content for turn in seed.turns if turn.role == "user")
        return {
            value: (self._setting.toolbox.tools[each.call.name], name)
            for each in recorded_calls(seed)
            for name, value in each.call.arguments.items()
            if type(value) in (str, int) and _spelling(value).search(said)
            if not was_looked_up(value, seed.turns[: each.step])
        }

    def _swaps(self, seed: Trace, rng: Random) -> Iterator[dict[Any, Any]]:
        """New values for the slots, and at last none. Only its own are known to give an error."""
        slots = self._slots(seed)
        for _ in range(0 if any(each.failed for each in actions_in(seed)) else _DRAWS):
            drawn = {old: self._values.known(*slot, rng) for old, slot in slots.items()}
            swaps = {old: old if new is None else new for old, new in drawn.items()}
            if len(set(swaps.values())) == len(swaps) and self._is_like(seed, swaps):
                yield swaps
        yield {}

    def _is_like(self, seed: Trace, swaps: Mapping[Any, Any]) -> bool:
        """Where there are rules, a record of another kind may need another course."""
        if not self._setting.rules:
            return True
        likeness = Likeness(self._setting, seed)
        for action in actions_in(seed):
            if action.call.name in self._setting.toolbox.read_only:
                arguments = swapped_arguments(action.call, {**likeness.counterparts, **swaps})
                other = self._records.get(_key(action.call.name, arguments))
                if other is None or not likeness.matches(action, other):
                    return False
        return True


def can_vary(seed: Trace, setting: Setting) -> bool:
    """Each reply must be one to learn from, under the rules that hold now."""
    has_these_rules = not setting.rules or [turn.content for turn in seed.system] == [setting.system]
    is_whole = all(turn.is_target for turn in seed.turns if turn.role == "assistant")
    requests = [[turn.role for turn in each.given if turn.role != "system"] for each in user_turns(seed)]
    is_plain = bool(requests) and all(each == ["user"] for each in requests)
    return setting.language.is_the_seeds and has_these_rules and is_whole and is_plain


def _key(tool: str, arguments: Json) -> str:
    return dumps([tool, sorted(arguments.items())])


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
