"""Lark rules for calls, in llguidance's dialect."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from tooltune.schema import closed, normalise_parameters
from tooltune.trace import Json, Tool

# Objects with more keys than this are written in schema order.
MAX_FREE_KEYS = 24

_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "coerce_one_of": True,
    "lenient": True,
    "json_allow_general_unicode_escapes": True,
}
_NOTES = {"description", "default", "title", "examples", "format", "$schema"}
_DEFINITIONS = {"$defs", "definitions"}


@dataclass(frozen=True)
class Constraint:
    """`schema` holds names and arguments to the tools; without it any `{name, arguments}` passes."""

    schema: bool = True
    may_call: bool = True
    must_call: bool = False
    only: str | None = None
    parallel: bool = True

    @classmethod
    def for_choice(cls, choice: str | Json | None, tools: Sequence[Tool], parallel: bool) -> "Constraint":
        """From OpenAI's `tool_choice`: auto, none, required, or one tool."""
        if choice in (None, "auto", "none"):
            return cls(may_call=choice != "none", parallel=parallel)
        function = choice.get("function") if isinstance(choice, dict) else {"name": choice}
        name = function.get("name") if isinstance(function, dict) else None
        if choice == "required" and tools:
            return cls(must_call=True, parallel=parallel)
        if not any(tool.name == name for tool in tools):
            raise ValueError(f"tool_choice is {choice}, but no such tool is offered.")
        return cls(must_call=True, only=name, parallel=False)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def add(self, body: str, lazy: bool = False) -> str:
        name = f"r{len(self._lines)}"
        self._lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def lexeme(self, body: str) -> str:
        name = f"T{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def call(self, tools: Sequence[Tool], constraint: Constraint, key: str) -> str | None:
        """The rule for one call, or None when no call is allowed."""
        if not constraint.may_call:
            return None
        if not constraint.schema:
            name, arguments = self._json({"type": "string"}), self._json({"type": "object"})
            return self.add(" ".join([_literal('{"name": '), name, _literal(f', "{key}": '), arguments, '"}"']))
        calls = [self.named_call(tool, key) for tool in tools if constraint.only in (None, tool.name)]
        return self.add(" | ".join(calls)) if calls else None

    def named_call(self, tool: Tool, key: str) -> str:
        schema = closed(normalise_parameters(tool.parameters))
        definitions = {name: schema[name] for name in _DEFINITIONS & schema.keys()}
        head = _literal(f'{{"name": {_literal(tool.name)}, "{key}": ')
        return self.add(f'{head} {self._value(schema, definitions)} "}}"')

    def _json(self, schema: Json) -> str:
        return self.add("%json " + json.dumps({**schema, "x-guidance": _OPTIONS}))

    def _value(self, schema: Json, definitions: Json) -> str:
        keywords, kind = schema.keys() - _NOTES - _DEFINITIONS, schema.get("type")
        plain_object = kind == "object" and keywords <= {"type", "properties", "required", "additionalProperties"}
        if plain_object and schema.get("additionalProperties") is False:
            if len(schema.get("properties", {})) <= MAX_FREE_KEYS:
                return self._object(schema, definitions)
        elif kind == "array" and keywords == {"type", "items"} and isinstance(schema["items"], dict):
            item = self._value(schema["items"], definitions)
            return self.add(f'"[" ({item} (", " {item})*)? "]"')
        return self._json({key: value for key, value in schema.items() if key not in _NOTES} | definitions)

    def _object(self, schema: Json, definitions: Json) -> str:
        """Keys in any order, each at most once: the rule's parameter has one bit for each key written."""
        required = schema.get("required", [])
        names = required + [name for name in schema.get("properties", {}) if name not in required]
        if not names:
            return '"{}"'
        members = [
            self.add(f"{_literal(_literal(name) + ': ')} {self._value(schema['properties'][name], definitions)}")
            for name in names
        ]
        rest = f"rest{len(self._lines)}"
        more = [f'", " {member} {rest}::set_bit({bit}) %if bit_clear({bit})' for bit, member in enumerate(members)]
        done = f'"}}" %if is_ones([0:{len(required)}])' if required else '"}"'
        self._lines.append(f"{rest}::_: " + "\n    | ".join([done, *more]))
        first = [f'"{{" {member} {rest}::{hex(1 << bit)}' for bit, member in enumerate(members)]
        return self.add(" | ".join(first + ([] if required else ['"{}"'])))
