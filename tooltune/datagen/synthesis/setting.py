"""All that the conversations of one run have in common."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tooltune.datagen.assistant import Assistant
from tooltune.datagen.judging import judges_all
from tooltune.datagen.synthesis.language import Language
from tooltune.datagen.synthesis.seeds import Action, Seeds
from tooltune.datagen.synthesis.study import Rule, values_by_name
from tooltune.datagen.synthesis.toolbox import Toolbox
from tooltune.envs.scorers.mentions import mentions
from tooltune.tools.results import fields, parsed
from tooltune.trace import Tool, Trace


@dataclass(frozen=True)
class Setting:
    """`records` are real results. `judged` are the subjects on which the teacher judges."""

    toolbox: Toolbox
    seeds: Seeds
    system: str
    assistant: Assistant
    rules: Sequence[Rule]
    language: Language
    topics: Sequence[str]
    records: Sequence[Action]
    judged: frozenset[str]
    # Made-up texts for arguments, by name, for a teacher whose users would otherwise repeat the seeds'.
    texts: Mapping[str, Sequence[str]]
    # For the same teacher: the seeds that are cases of a rule.
    cases: Mapping[Rule, Sequence[Trace]] = field(default_factory=dict)

    @property
    def is_strong(self) -> bool:
        """Whether the teacher's word counts where a conversation leaves its scenario."""
        return judges_all(self.judged)

    @property
    def tools(self) -> tuple[Tool, ...]:
        return tuple(self.toolbox.tools.values())

    @cached_property
    def categories(self) -> set[str]:
        """The keys of results that may tell one kind of record from another.

        They hold one of a few words or whole numbers, as a status does, or words by which nothing is looked up.
        """
        counts = Counter(name for each in self.records for name, _ in fields(parsed(each.result)))
        looked_up_by = {str(value).casefold() for each in self.records for _, value in fields(each.call.arguments)}
        found = set()
        for name, values in values_by_name(self.records).items():
            words = {str(value).casefold() for value in values if not mentions(str(value))}
            are_few = 2 * len(values) <= counts[name] + 2
            is_code = all(type(value) is int or not mentions(str(value)) for value in values)
            if (are_few and is_code) or (words and not words & looked_up_by):
                found.add(name)
        return found
