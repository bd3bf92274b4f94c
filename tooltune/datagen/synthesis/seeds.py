"""What a few real traces show: the system prompt, real values and results, and where arguments come from."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from tooltune.datagen.synthesis.text import fields, mentions
from tooltune.datagen.synthesis.toolbox import Action, Toolbox
from tooltune.envs.reference import RecordedCall, user_turns
from tooltune.errors import UsageError
from tooltune.tools.results import is_error
from tooltune.trace import Trace, Turn

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Link:
    """The field `key` in a result of `source` can be given to `target` as its `argument`."""

    source: str
    key: str
    target: str
    argument: str


@dataclass(frozen=True)
class SeedTurn:
    """One user turn of a seed. The calls of a step were made together.

    `is_whole` is false if it has a call to a tool that is not offered, or leans on history that is left out here.
    """

    request: str
    steps: tuple[tuple[Action, ...], ...]
    answer: str
    is_whole: bool

    @property
    def actions(self) -> list[Action]:
        return [action for step in self.steps for action in step]


@dataclass
class Seeds:
    system: tuple[Turn, ...] = ()
    conversations: list[list[SeedTurn]] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    # The names of the arguments whose value a user said.
    said: set[str] = field(default_factory=set)

    @property
    def examples(self) -> list[SeedTurn]:
        return [example for conversation in self.conversations for example in conversation]

    @property
    def actions(self) -> list[Action]:
        return [action for example in self.examples for action in example.actions]

    def users_never_say(self, argument: str) -> bool:
        return argument not in self.said and any(link.argument == argument for link in self.links)


def read_seeds(traces: Sequence[Trace], toolbox: Toolbox) -> Seeds:
    systems = Counter(turn.content for trace in traces for turn in trace.system)
    seeds = Seeds(tuple(Turn("system", text) for text, _ in systems.most_common(1)))
    called = {call.name for trace in traces for turn in trace.turns for call in turn.calls}
    if called and not called & set(toolbox.tools):
        raise UsageError(f"The seeds call none of these tools, but {min(called)}. Give seeds that use them.")
    if unknown := called - set(toolbox.tools):
        log.warning(
            "The seeds call tools that are not offered. Those calls are not used: %s.", ", ".join(sorted(unknown))
        )
    for trace in traces:
        _read(trace, toolbox, seeds)
    return seeds


def _read(trace: Trace, toolbox: Toolbox, seeds: Seeds) -> None:
    earlier: list[Action] = []
    words = ""
    conversation = []
    for turn in user_turns(trace):
        request = " ".join(each.content for each in turn.given if each.role == "user")
        words += f" {request}"
        offered = [each for each in turn.calls if each.call.name in toolbox.tools]
        steps = tuple(tuple(map(_action, step)) for _, step in groupby(offered, lambda each: each.step))
        is_whole = len(offered) == len(turn.calls) and all(each.role in ("system", "user") for each in turn.given)
        example = SeedTurn(request, steps, turn.answer.content if turn.answer else "", is_whole)
        for action in example.actions:
            seeds.said |= {name for name, value in action.call.arguments.items() if mentions(words, value)}
            seeds.links += [link for link in _links(action, earlier, words) if link not in seeds.links]
            earlier.append(action)
        conversation.append(example)
    if conversation:
        seeds.conversations.append(conversation)


def _action(recorded: RecordedCall) -> Action:
    result = recorded.result or Turn("tool")
    return Action(recorded.call, result.content, is_error(result.content, result.failed))


def _links(action: Action, earlier: list[Action], words: str) -> Iterator[Link]:
    for name, value in action.call.arguments.items():
        if isinstance(value, bool) or mentions(words, value):
            continue
        for source in earlier:
            keys = [key for key, found in fields(source.result) if found == value]
            if keys and value not in source.call.arguments.values():
                yield Link(source.call.name, keys[0], action.call.name, name)
                break
