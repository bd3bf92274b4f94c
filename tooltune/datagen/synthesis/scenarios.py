"""A scenario: what a user wants, knows and does, turn by turn."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from tooltune.datagen.checks import choices_of
from tooltune.datagen.synthesis.study import Rule
from tooltune.trace import Call, Json, Tool, Trace
from tooltune.utils.similarity import name_words


class Kind(StrEnum):
    ONE_CALL = "one call"
    PARALLEL = "parallel calls"
    CHAIN = "chain"
    FOLLOW_UP = "follow-up"
    MISSING = "missing argument"
    ERROR = "error and recovery"
    CONFIRMATION = "confirmation"
    CHANGE_OF_MIND = "change of mind"
    CORRECTION = "correction"
    RELATIVE_DATE = "relative date"
    NO_FIT = "no tool fits"
    SMALL_TALK = "small talk"
    RULE_APPLIES = "a rule applies"
    RULE_NEARLY = "a rule nearly applies"
    VARIATION = "variation of a seed"
    # Never drawn: a conversation becomes this if a lookup shows that the request must be declined.
    REFUSAL = "refusal"


@dataclass(frozen=True)
class Wish:
    """A request that is to be worded. `number` tells it from the earlier ones for this deed and these arguments."""

    deed: str
    values: Json
    number: int
    # Real users' wordings, with placeholders for the values.
    examples: tuple[str, ...] = ()
    # Whether the deed is itself such a wording, to be paraphrased with its facts and reasons.
    is_message: bool = False


@dataclass(frozen=True)
class Beat:
    """One thing that the user does. The `calls` must follow, in order, and the tools in `not_yet` must not.

    In an open beat, what is right is not known beforehand. `fails` says that a call is to give an error, and `asks`
    that the reply must be a question. With a `goal`, the user has moved on from the scenario's, and knows these
    `values` in place of its own. `words` are the message itself, where that is written. A `wish` may give them.
    """

    instruction: str
    calls: tuple[str, ...] = ()
    not_yet: tuple[str, ...] = ()
    hides_values: bool = False
    is_open: bool = False
    fails: bool = False
    asks: bool = False
    goal: str = ""
    values: tuple[str, ...] = ()
    words: str = ""
    wish: Wish | None = None


@dataclass(frozen=True)
class Scenario:
    """`values` tell the user what they know. `wanted` has arguments that the calls of its tools must have."""

    kind: Kind
    goal: str
    beats: tuple[Beat, ...]
    values: tuple[str, ...] = ()
    tool: str | None = None
    wanted: tuple[Call, ...] = ()
    rule: Rule | None = None
    # The seed of which it is a variation.
    model: Trace | None = None
    # How the user writes: a persona and a topic, and some real messages.
    manner: str = ""
    real_messages: tuple[str, ...] = ()
    seed: int = 0
    # What it is meant to cover.
    aims: tuple[str, ...] = ()


def features_of(tool: Tool) -> dict[str, tuple[str, Any]]:
    """What there is to cover in a tool, by name: each optional argument, and each value of an enum."""
    found: dict[str, tuple[str, Any]] = {}
    for name, schema in tool.parameters.get("properties", {}).items():
        if name not in tool.parameters.get("required", ()):
            found[f"{tool.name}.{name}"] = (name, None)
        found |= {f"{tool.name}.{name}={value}": (name, value) for value in choices_of(schema)}
    return found


def features_in(call: Call) -> Iterator[str]:
    yield call.name
    for name, value in call.arguments.items():
        yield f"{call.name}.{name}"
        yield from (f"{call.name}.{name}={each}" for each in (value if isinstance(value, list) else [value]))


def in_words(tool: Tool) -> str:
    """A user who is shown a tool's name may write it."""
    return " ".join(name_words(tool.name))
