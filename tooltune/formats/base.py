"""What every format does: render prompts and targets, parse replies, and build the grammar."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from tooltune.formats import ollama_view
from tooltune.formats.arguments import in_schema_order
from tooltune.formats.escaping import Escaper
from tooltune.formats.grammar import Constraint
from tooltune.formats.template import PLAIN_TEMPLATE, jinja_source, settings_source
from tooltune.trace import Call, Json, Reply, Tool, Trace, Turn

# Raised whenever the text of a prompt or target changes. An adapter keeps the edition that it was trained with.
EDITION = 2

# Gives the id of a marker that is a control token, and None for one that is plain text.
TokenId = Callable[[str], int | None]


@dataclass(frozen=True)
class Frame:
    """What a format needs to know of the model's tokenizer. The default suits no model in particular."""

    template: str = PLAIN_TEMPLATE
    end: str = ""
    control: list[str] = field(default_factory=list)
    tokens: dict[str, str] = field(default_factory=lambda: {"bos_token": "", "eos_token": ""})
    system_role: bool = True
    bos: bool = False
    # Whether tools are shown as they were "written", or as "ollama" can pass them on.
    tool_text: str = "written"
    edition: int = EDITION

    @classmethod
    def from_json(cls, saved: Json) -> "Frame":
        """The frame in an adapter's card. The first edition did not record its number."""
        return cls(**{"edition": 1, **saved})


@dataclass(frozen=True)
class RenderedStep:
    """One step as text. The token `end` follows the target."""

    turn: int
    prompt: str
    target: str
    end: str


class Format(ABC):
    name: str
    trigger = ""
    # What the adapter's tokenizer carries.
    chat_template: str
    # Whether `grammar` gives one.
    has_grammar = True

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    @abstractmethod
    def prompt(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        """The text that the model continues. Raises `TemplateError` where the model's template refuses."""

    @abstractmethod
    def target(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        """What the assistant writes for the last of these turns, without the token that ends it."""

    @abstractmethod
    def parse(self, text: str, tools: Sequence[Tool] = ()) -> Reply:
        """Reads a reply. `tools` give the arguments' types, in forms that do not show them."""

    @abstractmethod
    def words_so_far(self, text: str) -> str:
        """The part of an unfinished reply that is certain to start its answer in words."""

    @abstractmethod
    def grammar(self, tools: Sequence[Tool], constraint: Constraint, token_id: TokenId) -> str:
        """A Lark grammar for llguidance."""

    @property
    def portable_template(self) -> str:
        """A template that gives the same prompts in llama.cpp, which hands it the request as the client wrote it."""
        return self.chat_template

    @property
    def ends(self) -> tuple[str, ...]:
        """The tokens that end a reply."""
        return (self.frame.end,)

    @property
    def stop_texts(self) -> tuple[str, ...]:
        """Texts that end a reply as the end token does. They are no part of it."""
        # An untrained base model does not write its end token. It goes on to the next turn of the plain template.
        return ("\n### ",) if self.frame.template == PLAIN_TEMPLATE else ()

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self.frame.control)

    def hopeless(self, text: str) -> bool:
        """Whether no ending could make this start of a reply parse."""
        return False

    def thought_closing(self, text: str) -> str:
        """What would close the thought in which this start of a reply breaks off. It is empty if none is open."""
        return ""

    def end_of(self, turn: Turn) -> str:
        """The token that ends this reply."""
        return self.frame.end

    def example(self, trace: Trace, turn: int) -> RenderedStep:
        """The step in which the assistant writes `trace.turns[turn]`."""
        prompt = self.prompt(trace.tools, trace.turns[:turn])
        target = self.target(trace.tools, trace.turns[: turn + 1])
        return RenderedStep(turn, prompt, target, self.end_of(trace.turns[turn]))

    def examples(self, trace: Trace) -> list[RenderedStep]:
        return [self.example(trace, turn) for turn in trace.targets]

    def shown(self, tool: Tool) -> Tool:
        """The tool as this format's prompts show it."""
        return ollama_view.as_ollama_gives(tool) if self.frame.tool_text == "ollama" else tool

    def arranged(self, call: Call, tools: Sequence[Tool]) -> Call:
        """The call with its arguments in the order in which the prompt lists them."""
        if self.frame.tool_text == "ollama":
            return Call(call.name, json.loads(json.dumps(call.arguments, sort_keys=True)))
        schema = next((self.shown(tool).schema for tool in reversed(tools) if tool.name == call.name), {})
        return Call(call.name, in_schema_order(call.arguments, schema, schema))

    def _settings(self) -> Json:
        """What our Jinja reads as `tt`."""
        return {
            "edition": self.frame.edition,
            "tool_text": self.frame.tool_text,
            "ollama_keywords": ollama_view.KEYWORDS,
        }

    def _reshaping(self) -> str:
        """Jinja that does to a request's tools what `shown` does."""
        return jinja_source("ollama_view", "reshape") if self.frame.tool_text == "ollama" else ""

    def _preamble(self) -> str:
        """Jinja that makes a runtime's date and tools those of training."""
        return settings_source(self._settings()) + jinja_source("date") + self._reshaping()


def _not_a_number(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a JSON number")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _not_a_number(text)


# Models write raw line breaks inside strings, which lose nothing; NaN cannot be written back as JSON.
DECODER = json.JSONDecoder(strict=False, parse_constant=_not_a_number, parse_float=_finite)


def to_call(value: Any, key: str = "arguments") -> Call:
    """Reads `{"name", "arguments"}`, and raises `ValueError` for anything else.

    The arguments may be a string of JSON, as they may for Ollama and for vLLM's parser of Granite.
    """
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("not a call")
    quoted = isinstance(value.get(key), str)
    arguments = DECODER.decode(value[key]) if quoted else value.get(key)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    json.dumps([value, arguments], ensure_ascii=False).encode()  # Half a surrogate pair could not be saved or sent.
    return Call(value["name"], arguments, quoted)
