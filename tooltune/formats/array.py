"""The json and hybrid formats: a JSON array of calls, after a thought in hybrid."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from jinja2.utils import Namespace

from tooltune.formats.base import DECODER, Format, Frame, to_call
from tooltune.formats.grammar import Constraint, Rules
from tooltune.formats.template import compiled
from tooltune.trace import ANSWER, Json, Reply, Tool, Trace, Turn, to_messages

_ANSWER_TOOL = Tool(ANSWER, "", {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]})
_OPEN_ANSWER = re.compile(
    r'\s*\[\s*\{\s*"name":\s*"__answer__",\s*"arguments":\s*\{\s*"text":\s*"((?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*)'
)


class ArrayFormat(Format):
    def __init__(self, frame: Frame, trigger: str = "") -> None:
        super().__init__(frame)
        self.trigger = trigger
        self.name = "hybrid" if trigger else "json"
        self.chat_template = (
            self._macros + "{%- set tt_out = namespace(value=none) -%}{{- tt_messages(messages, tools, tt_out) -}}"
            "{%- set messages = tt_out.value -%}{%- set tools = none -%}{%- set enable_thinking = false -%}"
            + self.frame.template
        )

    @property
    def _module(self) -> Any:
        return compiled(self._macros).module

    def messages(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> list[Json]:
        """The conversation as plain system, user and assistant text."""
        out = Namespace()
        self._module.tt_messages(to_messages(turns), [tool.to_json() for tool in tools], out)
        return out.value

    def rows(self, trace: Trace) -> list[Json]:
        """Prompt and completion rows that stock TRL trains on."""
        messages = self.messages(trace.tools, trace.turns)
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        turns = [index for index, turn in enumerate(trace.turns) if turn.role == "assistant"]
        return [
            {"id": f"{trace.id}#{turn}", "prompt": messages[:place], "completion": [messages[place]]}
            for turn, place in zip(turns, places, strict=True)
            if trace.turns[turn].is_target
        ]

    def target(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        return self._module.tt_target(to_messages(turns[-1:])[0], [tool.to_json() for tool in tools])

    def _split(self, text: str) -> tuple[str, str]:
        if not self.trigger:
            return "", text
        thought, _, array = ("\n" + text).partition("\n" + self.trigger)
        return thought.strip().removeprefix("Thought:").strip(), array

    def parse(self, text: str) -> Reply:
        thought, array = self._split(text)
        try:
            values = DECODER.decode(array)
            if not isinstance(values, list):
                raise ValueError("not an array")
            calls = [to_call(value) for value in values]
            words = "\n".join(call.arguments["text"] for call in calls if call.name == ANSWER)
        except (ValueError, KeyError, TypeError, RecursionError):
            return Reply(text, None, thought=thought)
        return Reply(text, tuple(call for call in calls if call.name != ANSWER), words, thought)

    def hopeless(self, text: str) -> bool:
        return not self.trigger and text.lstrip()[:1] not in ("", "[")

    def words_so_far(self, text: str) -> str:
        match = _OPEN_ANSWER.match(self._split(text)[1])
        words = DECODER.decode(f'"{match[1]}"') if match else ""
        return re.split("[\ud800-\udfff]", words)[0]

    def grammar(self, tools: Sequence[Tool], constraint: Constraint, token_id: Callable[[str], int | None]) -> str:
        rules = Rules()
        options = []
        if call := rules.call(tools, constraint, "arguments"):
            options.append(f'{call} (", " {call})*' if constraint.parallel else call)
        if not constraint.must_call:
            options.append('""')
        # A call of any name already covers the answer, and the lexer could not tell the two apart.
        if not constraint.must_call and (constraint.schema or not call):
            options.append(rules.named_call(_ANSWER_TOOL, "arguments"))
        array = f'"[" ({" | ".join(options)}) "]"'
        if not self.trigger:
            return rules.lark(array)
        if (token := token_id(self.trigger)) is not None:
            return rules.lark(rf'/(.|\n)*\n/? <[{token}]> " " {array}')
        thought = rules.add(rf"/((.|\n)*\n)?/ {json.dumps(self.trigger, ensure_ascii=False)}", lazy=True)
        return rules.lark(f'{thought} " " {array}')
