"""The one shape that every tracing tool's spans are turned into, and ways to look into its attributes."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from tooltune.messages.faults import BadRecord
from tooltune.messages.literals import DECODER
from tooltune.trace import Json

Kind = Literal["model", "tool", "other"]

_MODEL_KINDS = {"generation", "llm", "chat_model", "chat", "generate_content", "text_completion", "completion"}
_TOOL_KINDS = {"tool", "execute_tool", "function"}
OTHER_KINDS = {
    *("span", "event", "agent", "chain", "retriever", "evaluator", "embedding", "guardrail", "parser", "prompt"),
    *("general", "task", "workflow", "reranker", "score"),
}
KINDS = _MODEL_KINDS | _TOOL_KINDS | OTHER_KINDS

# Some exports nest what the conventions spell with dots. Only these are opened, since a call's arguments are not to be.
_NAMESPACE = re.compile(
    r"llm|input|output|tool|openinference(\.span)?|gen_ai(\.(input|output|tool|operation|response))?"
    r"|message|message_content|tool_call(\.function)?|function"
)


@dataclass(frozen=True)
class Event:
    name: str
    attributes: Json
    time: str = ""


@dataclass
class Span:
    """`input` and `output` are what the tool itself shows as such. `settings` are places where tools may stand."""

    trace: str = ""
    id: str = ""
    parent: str = ""
    name: str = ""
    kind: Kind = "other"
    start: str = ""
    input: Any = None
    output: Any = None
    attributes: Json = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    settings: list[Any] = field(default_factory=list)
    error: str = ""


def kind_of(name: Any) -> Kind:
    name = str(name).lower()
    return "model" if name in _MODEL_KINDS else "tool" if name in _TOOL_KINDS else "other"


def opened(value: Any) -> Any:
    """The JSON in a string, also if it is encoded twice. Any other text stays as it is."""
    while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        try:
            value = DECODER.decode(value)
        except ValueError:
            break
    return value


def opened_object(value: Any) -> Json:
    value = opened(value)
    return value if isinstance(value, dict) else {}


def dotted(value: Json, above: str = "") -> Json:
    """The attributes under their full names."""
    flat: Json = {}
    for key, item in value.items():
        if isinstance(item, dict) and _NAMESPACE.fullmatch(above + key):
            flat |= dotted(item, f"{above}{key}.")
        elif item is not None:
            flat[above + key] = item
    return flat


def indexed(attributes: Json, prefix: str) -> list[Json]:
    """The objects of a list that is spelled `prefix.0.key`, or that stands whole under the prefix."""
    if isinstance(whole := opened(attributes.get(prefix)), list):
        return [dotted(item) for item in whole]
    items: dict[int, Json] = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            number, _, rest = key[len(prefix) + 1 :].partition(".")
            if number.isdecimal() and rest:
                items.setdefault(int(number), {})[rest] = value
    # A limit drops the oldest attributes first. Only OpenInference is sure to count from 0.
    lost_its_start = min(items, default=0) > (0 if prefix.startswith("llm.") else 1) and "." in prefix
    after_gaps = [number for before, number in pairwise(sorted(items)) if number > before + 1]
    # A message of calls alone may have no attribute at all. The reply that made them is found later.
    if lost_its_start or not all(number - 2 in items and _is_result(items[number]) for number in after_gaps):
        raise BadRecord("missing_history", f"{prefix} has gaps, as a limit on the number of attributes leaves them")
    return [items[number] for number in sorted(items)]


def _is_result(message: Json) -> bool:
    return "tool" in (message.get("role"), message.get("message.role"))
