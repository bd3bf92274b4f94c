"""What every format does: render prompts and targets, parse replies, and build the grammar."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from tooltune.formats.grammar import Constraint
from tooltune.formats.template import PLAIN_TEMPLATE, compiled, macros
from tooltune.trace import Call, Reply, Tool, Trace, Turn, to_messages


@dataclass(frozen=True)
class Frame:
    """What a format needs to know of the model's tokenizer. The default suits no model in particular."""

    template: str = PLAIN_TEMPLATE
    end: str = ""
    control: list[str] = field(default_factory=list)
    tokens: dict[str, str] = field(default_factory=lambda: {"bos_token": "", "eos_token": ""})
    system_role: bool = True
    bos: bool = False


@dataclass(frozen=True)
class Example:
    """One step as text. `target` lacks the end token."""

    turn: int
    prompt: str
    target: str


class Format(ABC):
    name: str
    trigger = ""
    # What training renders, and what the adapter's tokenizer carries.
    chat_template: str

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    @abstractmethod
    def target(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        """What the assistant writes for the last of these turns."""

    @abstractmethod
    def parse(self, text: str) -> Reply: ...

    @abstractmethod
    def words_so_far(self, text: str) -> str:
        """The part of an unfinished reply that is certain to start its answer in words."""

    @abstractmethod
    def grammar(self, tools: Sequence[Tool], constraint: Constraint, token_id: Callable[[str], int | None]) -> str:
        """A Lark grammar for llguidance. `token_id` gives the id of a marker that is a control token."""

    @property
    def stop_texts(self) -> tuple[str, ...]:
        """Texts that end a reply as the end token does. They are no part of it."""
        # An untrained base model does not write its end token. It goes on to the next turn of the plain template.
        return ("\n### ",) if self.frame.template == PLAIN_TEMPLATE else ()

    def hopeless(self, text: str) -> bool:
        """Whether no ending could make this start of a reply parse."""
        return False

    def prompt(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        return self._render(tools, turns, add_generation_prompt=True)

    def example(self, trace: Trace, turn: int) -> Example:
        prompt = self.prompt(trace.tools, trace.turns[:turn])
        return Example(turn, prompt, self.target(trace.tools, trace.turns[: turn + 1]))

    def examples(self, trace: Trace) -> list[Example]:
        return [self.example(trace, turn) for turn in trace.targets]

    def _render(self, tools: Sequence[Tool], turns: Sequence[Turn], add_generation_prompt: bool) -> str:
        return compiled(self.chat_template).render(
            messages=to_messages(turns),
            tools=[tool.to_json() for tool in tools] or None,
            add_generation_prompt=add_generation_prompt,
            **self.frame.tokens,
        )

    @cached_property
    def _macros(self) -> str:
        settings = {
            "trigger": self.trigger,
            "system_role": self.frame.system_role,
            "bos": self.frame.bos,
            "control": self.frame.control,
            "codes": {token[0]: f"{ord(token[0]):04x}" for token in self.frame.control},
        }
        return (
            macros("native" if self.name == "native" else "array", settings)
            # Some templates print today's date, which would change the prompt from day to day.
            + "{%- set date_string = date_string | default('26 Jul 2024') -%}"
        )


def _not_a_number(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a JSON number")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _not_a_number(text)


# Models write raw line breaks inside strings, which lose nothing; NaN cannot be written back as JSON.
DECODER = json.JSONDecoder(strict=False, parse_constant=_not_a_number, parse_float=_finite)


def to_call(value: Any, key: str = "arguments") -> Call:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str) and isinstance(value.get(key), dict)):
        raise ValueError("not a call")
    json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair could not be saved or sent.
    return Call(value["name"], value[key])
