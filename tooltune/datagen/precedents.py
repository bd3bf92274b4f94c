"""What the other logs say about how a job is done. Any may be wrong, so only those that pass the checks count."""

from collections import Counter
from collections.abc import Sequence

from tooltune.datagen import checks
from tooltune.datagen.assistant import course_of, examples_among, within_room
from tooltune.trace import Trace, Turn
from tooltune.utils.similarity import OverlapIndex

_SIMILAR = 3
_SEARCHED = 16
# Of an argument's values, so many must be word for word. The others may be the very mistakes that are looked for.
_MOSTLY = 0.8


class Precedents:
    """`usual` are a few logs of common kinds, and `copied` the arguments that are mostly taken word for word."""

    def __init__(self, logs: Sequence[Trace]) -> None:
        self._sound = [log for log in logs if _is_sound(log)]
        self._index = OverlapIndex((_requests(log.turns) for log in self._sound), 1)
        courses = Counter(map(course_of, logs))
        self.usual = examples_among([log for log in self._sound if courses[course_of(log)] >= checks.ENOUGH_EXAMPLES])
        self.copied = checks.copied_arguments(logs, _MOSTLY)

    def like(self, log: Trace, place: int) -> list[Trace]:
        """Those whose users asked most nearly what this one had by then. The nearest comes last."""
        found = [self._sound[number] for number, _ in self._index.nearest(_requests(log.turns[:place]), _SEARCHED)]
        return within_room(others(found, log))[:_SIMILAR][::-1]


def others(examples: Sequence[Trace], log: Trace) -> list[Trace]:
    """Those over the log's tools. A log that is its own example would only be copied."""
    return [each for each in examples if each is not log and each.tools == log.tools]


def _is_sound(log: Trace) -> bool:
    is_whole = len(log.targets) == sum(turn.role == "assistant" for turn in log.turns)
    return is_whole and not any(checks.step_fault(log.tools, log.turns[: place + 1]) for place in log.targets)


def _requests(turns: Sequence[Turn]) -> str:
    """Without the words that hold a digit or an address, since a shared value says little about what is wanted."""
    said = checks.users_words(turns)
    return " ".join(word for word in said.split() if not any(each.isdigit() or each == "@" for each in word))
