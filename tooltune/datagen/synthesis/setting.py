"""All that the conversations of one run have in common, and what the teacher is told when it plays the assistant."""

from collections.abc import Sequence
from dataclasses import dataclass

from tooltune.datagen.synthesis.seeds import Action, Seeds
from tooltune.datagen.synthesis.study import Language, Rule
from tooltune.datagen.synthesis.toolbox import Toolbox
from tooltune.envs.questions import transcript
from tooltune.trace import Tool, Trace

_WITH_WORDS = (
    "Use the tools to do what the user asks, within the instructions above. Look up what a tool can tell you, and do "
    "not ask the user for it. Never guess a value: if one is missing, ask for it. Say only what the results show, in "
    "one or two short sentences, in the user's language."
)
_ONLY_CALLS = "Reply to every message with a tool call, and never with words. Give only the values that the user gave."
_EXAMPLE_CHARACTERS = 3500


@dataclass(frozen=True)
class Setting:
    """`records` are real results. `judged` are the subjects on which the teacher judges."""

    toolbox: Toolbox
    seeds: Seeds
    system: str
    guidance: str
    rules: Sequence[Rule]
    language: Language
    topics: Sequence[str]
    records: Sequence[Action]
    judged: frozenset[str]

    @property
    def tools(self) -> tuple[Tool, ...]:
        return tuple(self.toolbox.tools.values())


def examples_among(seeds: Seeds) -> list[Trace]:
    """Seeds that differ in their course, shortest first. Half at most, so that the teacher can be tried on the rest."""
    by_course: dict[object, Trace] = {}
    for trace in sorted(seeds.traces, key=lambda trace: len(_shown(trace))):
        course = tuple(call.name for turn in trace.turns for call in turn.calls)
        by_course.setdefault(course, trace)
    chosen: list[Trace] = []
    for trace in by_course.values():
        if 2 * len(chosen) < len(seeds.traces) and sum(map(len, map(_shown, [*chosen, trace]))) <= _EXAMPLE_CHARACTERS:
            chosen.append(trace)
    return chosen


def guidance_from(seeds: Seeds, examples: Sequence[Trace]) -> str:
    parts = [_ONLY_CALLS if seeds.only_calls else _WITH_WORDS]
    if examples:
        parts.append("These logs of other conversations show how it is done. Their values do not hold in this one.")
    return "\n\n".join([*parts, *map(_shown, examples)])


def _shown(trace: Trace) -> str:
    return transcript(trace.turns[len(trace.system) :])
