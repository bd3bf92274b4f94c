"""The one conversation type that every reader yields and every format renders."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]

# The reserved call that carries an answer in words in the json and hybrid formats.
ANSWER = "__answer__"
NO_TOOL_FITS = "None of the available tools fits this request."


@dataclass(frozen=True, slots=True)
class Tool:
    """`parameters` is the schema in normal form, which the first release's adapters and saved evaluations know."""

    name: str
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    # The JSON Schema as the user wrote it. Two tools that differ only in its spelling are the same tool.
    written: Json | None = field(default=None, repr=False, compare=False)
    # The JSON that a benchmark prescribes for it, in prompts that list each tool as JSON.
    listing: Json | None = field(default=None, repr=False, compare=False)

    @property
    def schema(self) -> Json:
        """The JSON Schema that a runtime will be given. The normal form stands in where none was written."""
        return self.parameters if self.written is None else self.written

    @property
    def defaults(self) -> Json:
        """The values that its schema gives to arguments that are left out."""
        schemas = self.parameters.get("properties", {}).items()
        return {key: each["default"] for key, each in schemas if isinstance(each, dict) and "default" in each}

    def to_json(self) -> Json:
        """In OpenAI's shape, with the schema in normal form."""
        return self._with(self.parameters)

    def as_written(self) -> Json:
        """In OpenAI's shape, with the schema as the user wrote it."""
        return self._with(self.schema)

    def _with(self, schema: Json) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: Json
    # The model wrote the arguments as a string of JSON. Runtimes read that, and BFCL's checker does not.
    quoted: bool = field(default=False, repr=False, compare=False)
    # Gemini's thought signature, which it wants back with the call. It is never stored.
    signature: str = field(default="", repr=False, compare=False)

    def to_json(self) -> Json:
        return {"name": self.name, "arguments": self.arguments}


@dataclass(frozen=True, slots=True)
class Turn:
    """One message. An assistant turn with neither words nor calls means that no tool fits."""

    role: Role
    content: str = ""
    calls: tuple[Call, ...] = ()
    thought: str = ""
    weight: int = 1
    # A tool's result that its log marks as an error.
    failed: bool = field(default=False, repr=False, compare=False)

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and self.weight != 0

    @property
    def has_words(self) -> bool:
        return _has_words(self.content)


@dataclass(frozen=True, slots=True)
class Trace:
    """Tool turns follow the assistant turn that they answer, in the order of its calls."""

    id: str
    tools: tuple[Tool, ...]
    turns: tuple[Turn, ...]
    # For a trace that serves as a task: arguments that may be worded freely, as `tool.argument`,
    # and tools that the model may call more than the trace does.
    free_arguments: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()
    # In a preference pair, the reply to which the last turn is preferred.
    rejected: Turn | None = None
    # How `generate` made it. `teacher` is the model that wrote its words.
    synthetic: Json | None = field(default=None, repr=False, compare=False)

    @property
    def targets(self) -> list[int]:
        """The places of the turns that are trained on."""
        return [index for index, turn in enumerate(self.turns) if turn.is_target]

    @property
    def query(self) -> str:
        """What the user said first."""
        return next((turn.content for turn in self.turns if turn.role == "user"), "")

    @property
    def system(self) -> tuple[Turn, ...]:
        """The system turn that opens it, or none."""
        return tuple(turn for turn in self.turns[:1] if turn.role == "system")

    @property
    def ends_with_answer(self) -> bool:
        return self.turns[-1].role == "assistant" and not self.turns[-1].calls

    def with_tools(self, tools: tuple[Tool, ...]) -> "Trace":
        """With these tools in place of its own. Only they stay marked as read-only."""
        names = {tool.name for tool in tools}
        return replace(self, tools=tools, read_only=tuple(name for name in self.read_only if name in names))

    def with_rejected(self) -> "Trace":
        """The other side of a pair."""
        assert self.rejected is not None
        return replace(self, turns=(*self.turns[:-1], replace(self.rejected, weight=1)), rejected=None)

    def to_json(self) -> Json:
        """A row of the trace file, or for a pair, TRL's preference row."""
        tools = [tool.as_written() for tool in self.tools]
        messages = to_messages(self.turns)
        row: Json = {"id": self.id, "tools": tools}
        if self.rejected:
            rejected = to_messages(self.with_rejected().turns)[-1:]
            row |= {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": rejected}
        else:
            row["messages"] = messages
        if self.synthetic:
            row["synthetic"] = self.synthetic
        for_tasks = {"free_arguments": self.free_arguments, "read_only": self.read_only}
        return row | {key: list(names) for key, names in for_tasks.items() if names}


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model wrote. `calls` is None when it did not parse, which is not a choice to make no call."""

    text: str
    calls: tuple[Call, ...] | None
    content: str = ""
    thought: str = ""
    status: Literal["ok", "cut_off", "failed"] = "ok"
    # It failed because the prompt is past the model's context, so asking again would not help.
    too_long: bool = False
    # It failed because the endpoint's content filter withheld it.
    filtered: bool = False
    # What it cost, or 0 if that is not known.
    prompt_tokens: int = field(default=0, repr=False, compare=False)
    new_tokens: int = field(default=0, repr=False, compare=False)

    @property
    def has_words(self) -> bool:
        return _has_words(self.content)

    def as_turn(self) -> Turn:
        """A reply that did not parse stays in the history as its text, and is no target to train on."""
        if self.calls is None:
            return Turn("assistant", self.text, weight=0)
        return Turn("assistant", self.content, self.calls, self.thought)


def _has_words(content: str) -> bool:
    """Whether it says more than that no tool fits."""
    return content.strip() not in ("", NO_TOOL_FITS)


def as_history(turns: Sequence[Turn]) -> list[Turn]:
    """The turns, with none of them a target."""
    return [replace(turn, weight=0) if turn.is_target else turn for turn in turns]


def last_request(turns: Sequence[Turn]) -> int:
    """The place of the user's last message, or 0 if there is none."""
    return max((place for place, turn in enumerate(turns) if turn.role == "user"), default=0)


def to_messages(turns: Sequence[Turn]) -> list[Json]:
    """Turns in the OpenAI and transformers shape."""
    messages: list[Json] = []
    unanswered: list[Json] = []
    count = 0
    for turn in turns:
        message: Json = {"role": turn.role, "content": turn.content}
        if turn.thought:
            message["reasoning_content"] = turn.thought
        if turn.calls:
            message["tool_calls"] = [
                {"id": f"call_{count + n}", "type": "function", "function": call.to_json()}
                for n, call in enumerate(turn.calls)
            ]
            count += len(turn.calls)
            unanswered = list(message["tool_calls"])
        if turn.role == "tool" and unanswered:
            call = unanswered.pop(0)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        if turn.role == "assistant" and not turn.weight:
            message["weight"] = 0
        messages.append(message)
    return messages
