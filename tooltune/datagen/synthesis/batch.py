"""Draws, plays and sifts conversations until there are enough.

They go in waves, each drawn from what the earlier waves gave. So the order in which replies come changes nothing.
"""

import re
from collections.abc import Iterator
from random import Random

from tooltune.datagen.checks import Fault, users_words
from tooltune.datagen.synthesis.conversation import Written, write
from tooltune.datagen.synthesis.planner import Planner
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.teacher import AT_ONCE, Teacher
from tooltune.utils.similarity import OverlapIndex

NEAR_DUPLICATE = "near_duplicate"

# The first wave is small, so that the cost is soon known.
_FIRST_WAVE = 8
# The share of word pairs in common from which two texts count as the same.
_MOST_OVERLAP = 0.75
# The work stops if so few of so many conversations in a row are kept.
_WINDOW = 100
_FEWEST_KEPT = 5


class Batch:
    """The training traces, or with `apart_from`, the held-out tasks that must differ from them."""

    def __init__(self, setting: Setting, wanted: int, seed: int, apart_from: "Batch | None" = None) -> None:
        self.wanted = wanted
        self.played: list[Written] = []
        self._setting = setting
        self._apart_from = apart_from
        self._seed = f"{seed}:{'tasks' if apart_from else 'traces'}"
        self._planner = Planner(setting, held_out=apart_from is not None)
        self._texts = OverlapIndex((), 2)
        self._wordings = OverlapIndex((), 2)

    @property
    def kept(self) -> list[Written]:
        return [each for each in self.played if not each.fault]

    @property
    def rejected(self) -> list[Written]:
        return [each for each in self.played if each.fault]

    @property
    def gave_up(self) -> bool:
        is_barren = sum(not each.fault for each in self.played[-_WINDOW:]) < _FEWEST_KEPT
        return len(self.played) >= _WINDOW and is_barren and len(self.kept) < self.wanted

    def fill(self, teacher: Teacher) -> Iterator[None]:
        """Yields after each wave. What has ended is sifted also if the wave is cut short."""
        access = self._setting.toolbox.access
        at_once = 1 if access and access.takes_turns else AT_ONCE
        while (missing := self.wanted - len(self.kept)) and not self.gave_up:
            numbers = range(len(self.played), len(self.played) + min(missing, AT_ONCE if self.played else _FIRST_WAVE))
            scenarios = [self._planner.draw(Random(f"{self._seed}:{number}")) for number in numbers]
            ended: dict[int, Written] = {}
            try:
                ended.update(teacher.run((write(self._setting, each) for each in scenarios), at_once))
            finally:
                for number in sorted(ended):
                    self._sift(ended[number])
            yield

    def _sift(self, written: Written) -> None:
        self.played.append(written)
        written.fault = written.fault or self._repetition(written)
        if written.fault:
            # Not in full, or what always fails would take all the work.
            self._planner.effort.subtract(dict.fromkeys(written.scenario.aims, 0.5))
        else:
            self._texts.add(users_words(written.turns))
            self._wordings.add(_wording(written))

    def _repetition(self, written: Written) -> Fault | None:
        if _is_near(self._texts, users_words(written.turns)):
            return Fault(NEAR_DUPLICATE, "the user says nearly the same in another conversation")
        if self._apart_from and _is_near(self._apart_from._wordings, _wording(written)):
            return Fault(NEAR_DUPLICATE, "a training trace has this wording")
        return None


def _is_near(index: OverlapIndex, text: str) -> bool:
    return any(overlap >= _MOST_OVERLAP for _, overlap in index.nearest(text, 1))


def _wording(written: Written) -> str:
    """What the user says, less the values of the calls."""
    text = users_words(written.turns)
    for value in (value for turn in written.turns for call in turn.calls for value in call.arguments.values()):
        text = re.sub(rf"(?<!\w){re.escape(str(value))}(?!\w)", " ", text, flags=re.IGNORECASE)
    return text
