"""Ways to say what each tool does, and the words by which a request for it is known."""

import re
from collections import Counter
from collections.abc import Sequence

from tooltune.data_prep.synth.catalogue import entries
from tooltune.datagen.synthesis import prompts
from tooltune.datagen.synthesis.arguments import Argument
from tooltune.datagen.synthesis.prompts import PROMPTS
from tooltune.datagen.synthesis.seeds import Seeds
from tooltune.datagen.synthesis.teacher import Asking, Teacher, ask_for_value
from tooltune.datagen.synthesis.text import identifiers, leaves, spoken, telling, without
from tooltune.datagen.synthesis.toolbox import Toolbox
from tooltune.trace import Tool
from tooltune.utils.similarity import OverlapIndex

_PROPOSALS = 3
# Words of its own that a weak teacher may put into a goal. With more, it describes some other tool.
_MOST_NEW_WORDS = 2
_MOST_LISTED = 16


class Wordings:
    """`goals` holds short orders for each tool, such as "Cancel an order". The first is from its description."""

    def __init__(self, toolbox: Toolbox, seeds: Seeds) -> None:
        self.goals = {name: [prompts.purpose(tool)] for name, tool in toolbox.tools.items()}
        self.off_topic: list[str] = []
        self._toolbox = toolbox
        self._seeds = seeds
        self._index = OverlapIndex((f"{spoken(name)} {goals[0]}" for name, goals in self.goals.items()), 1)
        self._own = {name: telling(f"{name} {goals[0]}") for name, goals in self.goals.items()}
        self._cues = {name: set(words) for name, words in self._own.items()}
        self._spread = Counter(word for words in self._own.values() for word in words)
        self._labels = {
            name: telling(" ".join(f"{each.label} {each.description}" for each in listed))
            for name, listed in toolbox.arguments.items()
        }

    def gather(self, teacher: Teacher, seed: int, is_strong: bool) -> None:
        tools = list(self._toolbox.tools.values())
        jobs = [self._proposal(tool, seed + number) for tool in tools for number in range(_PROPOSALS)]
        proposed = list(dict.fromkeys(pair for pairs in teacher.finish(jobs) for pair in pairs))
        proposed = [(tool, goal) for tool, goal in proposed if not self.names_another([tool], goal)]
        if not is_strong:
            proposed = [each for each in proposed if len(telling(each[1]) - self._own[each[0]]) <= _MOST_NEW_WORDS]
        picked = teacher.finish(self._tool_for(goal, tool) for tool, goal in proposed)
        for (tool, goal), name in zip(proposed, picked, strict=True):
            if name == tool:
                self._add_goal(tool, goal)
        self._add_vague_goals()
        self._add_seed_cues()
        everything = set().union(*self._own.values())
        self.off_topic = [each.description for each in entries() if not telling(each.description) & everything]
        if is_strong:
            (near,) = teacher.finish([ask_for_value(prompts.for_near_misses(tools[:_MOST_LISTED], seed))])
            self.off_topic += 4 * (near or [])

    def vocabulary(self, tools: Sequence[str]) -> set[str]:
        """The words that are to be expected where these tools are spoken of."""
        words = set().union(*(self._cues[tool] | self._labels[tool] for tool in tools))
        return words | telling(" ".join(self._toolbox.tools[tool].description for tool in tools))

    def is_asked_for(self, tool: str, goal: str, request: str) -> bool:
        """Whether the request has a word for this tool, or several that no other tool has together."""
        said = telling(request) & self._own[tool]
        if len(said) > 1 and sum(said <= words for words in self._own.values()) == 1:
            return True
        cues = (self._cues[tool] | telling(goal)) - self._labels[tool] or self._cues[tool]
        rarest = min((self._spread[word] for word in self._own[tool]), default=0)
        own = {word for word in cues if self._spread[word] <= rarest}
        return not own or bool(own & telling(request))

    def belongs_to_one_tool(self, argument: Argument) -> bool:
        """Whether naming one of its choices says which tool is meant, as in "Is the wifi down?"."""
        listed = [each for arguments in self._toolbox.arguments.values() for each in arguments]
        is_alone = sum(each.choices == argument.choices for each in listed) == 1
        return argument.is_required and is_alone and all(isinstance(each, str) for each in argument.choices or [None])

    def names_another(self, tools: Sequence[str], request: str) -> str | None:
        """A tool whose name has a word of the request that belongs to it alone."""
        unexpected = telling(request) - set().union(*(self._own[tool] | self._labels[tool] for tool in tools))
        for name in self.goals:
            if any(self._spread[word] == 1 for word in telling(name) & unexpected):
                return name
        return None

    def _proposal(self, tool: Tool, seed: int) -> Asking[list[tuple[str, str]]]:
        goals = yield from ask_for_value(prompts.for_goals(tool, seed))
        tidy = (goal.strip().rstrip(".") for goal in goals or ())
        return [(tool.name, goal) for goal in tidy if re.fullmatch(r"[\w ',-]{6,70}", goal) and not identifiers(goal)]

    def _tool_for(self, goal: str, meant: str) -> Asking[str | None]:
        """A wording counts only if it has a word that belongs to its tool alone, or the teacher can tell the tool."""
        if any(self._spread[word] == 1 for word in telling(goal) & self._own[meant]):
            return meant
        tools = list(self._toolbox.tools.values())
        if len(tools) > _MOST_LISTED:
            nearest = self._index.nearest(f"{spoken(meant)} {self.goals[meant][0]}", _MOST_LISTED)
            tools = [tools[place] for place, _ in sorted(nearest)]
        return (yield from ask_for_value(prompts.for_choice_of_tool(tools, goal)))

    def _add_goal(self, tool: str, goal: str) -> None:
        self.goals[tool].append(goal)
        self._cues[tool] |= telling(goal)

    def _add_vague_goals(self) -> None:
        """A user who only asks after a thing wants the tool that gets it, as `get_loan(loan_id)` does."""
        for tool, arguments in self._toolbox.arguments.items():
            required = [each for each in arguments if each.is_required]
            if len(required) != 1 or not required[0].is_identifier:
                continue
            noun = required[0].noun
            if re.fullmatch(rf"(get|show|read|fetch|view) {re.escape(noun)}( status| details| info)?", spoken(tool)):
                for goal in (each.format(noun) for each in PROMPTS["vague_goals"]["forms"]):
                    if not self.names_another([tool], goal):
                        self._add_goal(tool, goal)

    def _add_seed_cues(self) -> None:
        for example in self._seeds.examples:
            asked = {action.call.name for action in example.actions}
            if len(asked) == 1 and not any(action.failed for action in example.actions):
                values = [value for action in example.actions for _, value in leaves(action.call.arguments)]
                self._cues[asked.pop()] |= telling(without(example.request, values))
