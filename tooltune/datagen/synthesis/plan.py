"""A conversation before it has words."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from tooltune.datagen.synthesis.arguments import Argument
from tooltune.datagen.synthesis.text import leaves
from tooltune.datagen.synthesis.toolbox import Action


class Kind(StrEnum):
    ONE_CALL = "one call"
    PARALLEL = "parallel calls"
    CHAIN = "chain"
    FOLLOW_UP = "follow-up"
    MISSING = "missing argument"
    ERROR = "error and recovery"
    NO_FIT = "no tool fits"
    SMALL_TALK = "small talk"
    LIKE_A_SEED = "like a seed"


class Move(StrEnum):
    """What the user does in a turn."""

    REQUEST = "request"
    FOLLOW_UP = "follow_up"
    SUPPLY = "supply"
    CORRECT = "correct"
    OFF_TOPIC = "off_topic"
    CHAT = "chat"


@dataclass(frozen=True)
class Detail:
    """What the user must say of an argument. `words` are its value, or the meaning of a coded one."""

    argument: Argument
    words: Any

    @property
    def spelled_out(self) -> list[Any]:
        """A flag is told by its name, and all else by its value."""
        return [value for _, value in leaves(self.words) if not isinstance(value, bool)]


@dataclass(frozen=True)
class Wish:
    """One thing that the user asks for. `referred` maps what the user only points to, to how: "the same"."""

    goal: str
    tool: str = ""
    details: tuple[Detail, ...] = ()
    referred: dict[str, str] = field(default_factory=dict)
    # Tools that must run first, though the user does not ask for them.
    lookups: tuple[str, ...] = ()
    # Whether it is told by its values alone, as part of the wish before it.
    is_implied: bool = False


@dataclass(frozen=True)
class Exchange:
    """One user turn, and the steps that answer it. The calls of a step are made together."""

    move: Move
    wishes: tuple[Wish, ...]
    steps: tuple[tuple[Action, ...], ...] = ()
    # What the user leaves out, and the assistant must ask for.
    missing: Argument | None = None
    # The user's message, where a seed gives it.
    words: str = ""

    @property
    def actions(self) -> list[Action]:
        return [action for step in self.steps for action in step]

    @property
    def details(self) -> list[Detail]:
        return [detail for wish in self.wishes for detail in wish.details]

    @property
    def values(self) -> list[Any]:
        """All that the user must spell out."""
        return [value for detail in self.details for value in detail.spelled_out]

    @property
    def tools(self) -> list[str]:
        return [tool for wish in self.wishes for tool in (*wish.lookups, wish.tool) if tool]

    @property
    def failure(self) -> Action | None:
        """The error on which it ends."""
        return next((action for step in self.steps[-1:] for action in step if action.failed), None)

    @property
    def to_report(self) -> list[Action]:
        """The actions that the answer is about."""
        lookups = {tool for wish in self.wishes for tool in wish.lookups}
        wanted = [action for action in self.actions if not action.failed and action.call.name not in lookups]
        return [self.failure] if self.failure else wanted


@dataclass(frozen=True)
class Plan:
    kind: Kind
    exchanges: tuple[Exchange, ...]

    @property
    def actions(self) -> list[Action]:
        return [action for exchange in self.exchanges for action in exchange.actions]

    @property
    def signature(self) -> str:
        """The same for plans that make the same calls, or that make none and are about the same thing."""
        calls = sorted(json.dumps(action.call.to_json(), sort_keys=True) for action in self.actions)
        return " ".join(calls or (wish.goal for wish in self.exchanges[0].wishes))

    @property
    def has_simulated_error(self) -> bool:
        """It could then be no task for the real tools, which would not give that error."""
        return any(action.failed and action.simulated for action in self.actions)

    @property
    def free_arguments(self) -> tuple[str, ...]:
        """Those whose value is a phrase, which a model may rightly word otherwise."""
        details = [detail for exchange in self.exchanges for detail in exchange.details if not detail.argument.choices]
        phrases = [each for each in details if isinstance(each.words, str) and " " in each.words]
        return tuple(sorted({each.argument.full_name for each in phrases}))

    def features(self) -> Iterator[str]:
        """What it covers: its kind, and each tool, argument and value."""
        yield self.kind
        for action in self.actions:
            yield action.call.name
            for name, value in action.call.arguments.items():
                yield f"{action.call.name}.{name}"
                yield value_feature(action.call.name, name, value)


def value_feature(tool: str, argument: str, value: Any) -> str:
    return f"{tool}.{argument}={json.dumps(value, ensure_ascii=False)}"
