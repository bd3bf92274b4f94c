"""All that the conversations of one run have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tooltune.datagen.assistant import Assistant
from tooltune.datagen.judging import judges_all
from tooltune.datagen.synthesis.language import Language
from tooltune.datagen.synthesis.seeds import Action, Seeds
from tooltune.datagen.synthesis.study import Rule
from tooltune.datagen.synthesis.toolbox import Toolbox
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
