"""The json and hybrid formats: a JSON array of calls, after a thought in hybrid."""

import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from tooltune.formats.base import DECODER, Frame, TokenId, to_call
from tooltune.formats.grammar import Constraint, Rules
from tooltune.formats.own import OwnFormat
from tooltune.formats.template import compiled, jinja_source, literal, settings_source
from tooltune.trace import ANSWER, Call, Json, Reply, Tool, Turn

# What runtimes are told starts a call. No reply has it, so their parsers, which would misread an array, leave it alone.
DECOY = "<calls_come_back_as_text>"
# The keywords that the compact tool list shows in a form of its own, or that say nothing to a model.
_PLACED = ["type", "nullable", "properties", "$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions", "$schema"]
_ANSWER_TOOL = Tool(ANSWER, "", {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]})
_OPEN_ANSWER = re.compile(
    r'\s*\[\s*\{\s*"name":\s*"__answer__",\s*"arguments":\s*\{\s*"text":\s*"((?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*)'
)


class ArrayFormat(OwnFormat):
    result_open = "Result: "

    def __init__(self, frame: Frame, trigger: str = "") -> None:
        self.trigger = trigger
        self.name = "hybrid" if trigger else "json"
        super().__init__(frame)

    @property
    def portable_template(self) -> str:
        return f"{{%- set tt_decoy = {literal(DECOY)} -%}}" + self._exported()

    def listing(self, tool: Tool) -> str:
        """The tool's lines in the prompt."""
        return _listing(self._macro_source, json.dumps(self.shown(tool).as_written()["function"]))

    def target(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        turn = turns[-1]
        answers = [Call(ANSWER, {"text": turn.content})] if turn.content else []
        array = "[" + ", ".join(self._call_json(call, tools) for call in turn.calls or answers) + "]"
        if not self.trigger:
            return array
        thought = (turn.thought or (turn.content if turn.calls else "")).strip(" \t\r\n")
        thought = self.escaper.prose(thought.replace(f"\n{self.trigger}", f" {self.trigger}"))
        opening = f"Thought: {thought}" if thought else "Thought:"
        return f"{opening}\n{self.trigger} {array}"

    def _system(self, system: str, tools: Sequence[Tool]) -> str:
        # The fixed part comes first, so that every conversation shares it as a prefix.
        listed = "\n".join(["Tools:", *map(self.listing, tools)]) if tools else "Tools: none"
        return self.escaper.prose("\n\n".join(part for part in (self._rules(), system, listed) if part))

    def _rules(self) -> str:
        opening = "Write only"
        if self.trigger:
            marker = "call marker" if self.trigger in self.frame.control else f'text "{self.trigger}"'
            opening = f'Write "Thought:" and a short thought. On a new line, write the {marker} and'
        return (
            opening + ' a JSON array of tool calls: [{"name": "...", "arguments": {...}}]. Write [] if no tool fits.\n'
            "To answer in words, call __answer__(text)."
        )

    def _settings(self) -> Json:
        return super()._settings() | {"trigger": self.trigger, "rules": self._rules(), "placed_keywords": _PLACED}

    def _macros(self) -> str:
        return jinja_source("compact", "array")

    @cached_property
    def _macro_source(self) -> str:
        return settings_source(self._settings()) + jinja_source("common") + self._macros()

    def _split(self, text: str) -> tuple[str, str]:
        if not self.trigger:
            return "", text
        thought, _, array = ("\n" + text).partition("\n" + self.trigger)
        return thought.strip().removeprefix("Thought:").strip(), array

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> Reply:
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

    def grammar(self, tools: Sequence[Tool], constraint: Constraint, token_id: TokenId) -> str:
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


@lru_cache(maxsize=4096)
def _listing(macros: str, function: str) -> str:
    module: Any = compiled(macros, trusted=True).module
    try:
        return str(module.tt_tool(json.loads(function)))
    except (TypeError, RecursionError) as error:
        raise TemplateError(f"a tool's schema is malformed: {error}") from error
