"""Lark rules for calls, in llguidance's dialect."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tooltune.formats.enforceable import compiles, json_rule
from tooltune.schema import closed, types_of
from tooltune.schema.closing import Schema
from tooltune.trace import Json, Tool

# Objects with more keys than this are written in schema order.
MAX_FREE_KEYS = 24
# Longer limits on an array are left to llguidance, since a rule of our own grows with them.
_MAX_COUNTED_ITEMS = 1000

# Any key with its colon, as one lexeme. A listed key is one too, so the lexer never has to choose between the two.
_ANY_KEY = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*": /'
_OWN_OBJECT_KEYWORDS = {"patternProperties", "minProperties", "maxProperties"}
# Python writes numbers of these sizes with an exponent, which llguidance's ranges do not know.
_EXPONENT_FORMS = {
    r"/[1-9](\.[0-9]+)?e-(0[5-9]|[1-9][0-9]{1,2})/": (0, 1e-4),
    r"/-[1-9](\.[0-9]+)?e-(0[5-9]|[1-9][0-9]{1,2})/": (-1e-4, 0),
    r"/[1-9](\.[0-9]+)?e\+(1[6-9]|[2-9][0-9]|[1-3][0-9]{2})/": (1e16, math.inf),
    r"/-[1-9](\.[0-9]+)?e\+(1[6-9]|[2-9][0-9]|[1-3][0-9]{2})/": (-math.inf, -1e16),
}


@dataclass(frozen=True)
class Constraint:
    """`schema` holds names and arguments to the tools; without it any `{name, arguments}` passes."""

    schema: bool = True
    may_call: bool = True
    must_call: bool = False
    only: str | None = None
    parallel: bool = True
    # The names of the tools that may be called. The others are still shown in the prompt.
    allowed: frozenset[str] | None = None
    # A JSON Schema that an answer in words must satisfy. `Rules.value` gives its rule.
    answer: Json | None = field(default=None, hash=False)

    def allows(self, name: str) -> bool:
        return self.only in (None, name) and (self.allowed is None or name in self.allowed)

    @classmethod
    def for_choice(cls, choice: str | Json | None, tools: Sequence[Tool], parallel: bool) -> "Constraint":
        """From `tool_choice` of a chat or Responses request: auto, none, required, one tool, or allowed tools."""
        if choice in (None, "auto", "none"):
            return cls(may_call=choice != "none", parallel=parallel)
        if choice == "required" and tools:
            return cls(must_call=True, parallel=parallel)
        if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
            return cls(must_call=True, only=_offered_name(choice, tools), parallel=False)
        subset = choice.get("allowed_tools", choice)
        mode = subset.get("mode", "auto") if isinstance(subset, dict) else None
        if mode not in ("auto", "required") or not isinstance(subset.get("tools"), list):
            raise ValueError("allowed_tools needs a list of tools, and a mode of auto or required.")
        allowed = frozenset(_offered_name(entry, tools) for entry in subset["tools"])
        if mode == "required" and not allowed:
            raise ValueError("allowed_tools requires a call, but allows no tool.")
        return cls(may_call=bool(allowed), must_call=mode == "required", parallel=parallel, allowed=allowed)


def _offered_name(choice: object, tools: Sequence[Tool]) -> str:
    function = choice.get("function", choice) if isinstance(choice, dict) else {"name": choice}
    name = function.get("name") if isinstance(function, dict) else None
    for tool in tools:
        if tool.name == name:
            return tool.name
    raise ValueError(f"tool_choice names {choice}, but no such tool is offered.")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """Collects a grammar. Each method that adds a rule gives its name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._count = 0

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self, prefix: str = "r") -> str:
        """A name for a rule that refers to itself, and is defined later."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def add(self, body: str, lazy: bool = False) -> str:
        name = self.reserve()
        self.define(f"{name}[lazy]" if lazy else name, body)
        return name

    def lexeme(self, body: str) -> str:
        name = self.reserve("T")
        self.define(name, body)
        return name

    def call(self, tools: Sequence[Tool], constraint: Constraint, key: str) -> str | None:
        """The rule for one call, or None when no call is allowed."""
        if not constraint.may_call:
            return None
        if not constraint.schema:
            name = self.add(json_rule({"type": "string"}))
            arguments = self.add(json_rule({"type": "object"}))
            return self.add(" ".join([_literal('{"name": '), name, _literal(f', "{key}": '), arguments, '"}"']))
        calls = [self.named_call(tool, key) for tool in tools if constraint.allows(tool.name)]
        return self.add(" | ".join(calls)) if calls else None

    def named_call(self, tool: Tool, key: str) -> str:
        head = _literal(f'{{"name": {_literal(tool.name)}, "{key}": ')
        return self.add(f'{head} {self.value({"type": "object", **tool.schema}, top=True)} "}}"')

    def value(self, schema: Json, top: bool = False) -> str:
        """The rule for one JSON value of this schema, with the separators of `json.dumps`. Raises `ValueError`."""
        try:
            plain = closed(schema, top)
            return _Values(self, plain.get("$defs", {})).rule(plain)
        except (TypeError, AttributeError, KeyError, RecursionError) as error:
            raise ValueError(f"the schema is malformed: {error}") from error


class _Values:
    """The rules for one schema. Objects and arrays are built here, since `%json` fixes the order of keys."""

    def __init__(self, rules: Rules, definitions: Json) -> None:
        self._rules = rules
        self._definitions = definitions
        self._defined: dict[str, str] = {}

    def rule(self, schema: Schema) -> str:
        if not isinstance(schema, dict):
            return self._json({})
        if "$ref" in schema:
            return self._reference(schema["$ref"].removeprefix("#/$defs/"))
        if branches := [each for each in schema.get("anyOf") or schema.get("oneOf") or () if each is not False]:
            return self._rules.add(" | ".join(map(self.rule, branches)))
        kinds = types_of(schema) or (["object"] if "properties" in schema else [])
        if not kinds or schema.keys() & {"enum", "const"}:
            return self._json(schema)
        options = [self._of_kind({**schema, "type": kind}) for kind in kinds]
        return options[0] if len(options) == 1 else self._rules.add(" | ".join(options))

    def _reference(self, key: str) -> str:
        if key not in self._defined:
            self._defined[key] = self._rules.reserve()
            self._rules.define(self._defined[key], self.rule(self._definitions.get(key, True)))
        return self._defined[key]

    def _of_kind(self, schema: Json) -> str:
        if schema["type"] == "object":
            return self._object(schema)
        if schema["type"] == "array":
            return self._array(schema)
        return self._number(schema) if schema["type"] == "number" else self._json(schema)

    def _json_body(self, schema: Json) -> str:
        own = {key: value for key, value in schema.items() if key != "$defs"}
        refers = self._definitions and '"$ref"' in json.dumps(own)
        return json_rule({**own, "$defs": self._definitions} if refers else own)

    def _json(self, schema: Json) -> str:
        body = self._json_body(schema)
        if schema.keys() & {"allOf", "properties", "items"} and not compiles(body):
            body = json_rule({key: schema[key] for key in schema.keys() & {"type"}})
        return self._rules.add(body)

    def _number(self, schema: Json) -> str:
        low = max(schema.get(key, -math.inf) for key in ("minimum", "exclusiveMinimum"))
        high = min(schema.get(key, math.inf) for key in ("maximum", "exclusiveMaximum"))
        if (low, high) == (-math.inf, math.inf) or "multipleOf" in schema:
            return self._json(schema)
        forms = [form for form, (start, end) in _EXPONENT_FORMS.items() if low < end and start < high]
        return self._rules.add(" | ".join([self._json(schema), *forms]))

    def _array(self, schema: Json) -> str:
        leading = schema.get("prefixItems", [])
        least = int(schema.get("minItems", 0))
        most = len(leading) if schema.get("items") is False else schema.get("maxItems")
        if max(least, most or 0) > _MAX_COUNTED_ITEMS or (most is not None and most < least):
            return self._json(schema)
        if most == 0:
            return self._rules.add('"[" "]"')
        items = [self.rule(each) for each in leading[:most]]
        other = self.rule(schema.get("items", True))
        items = items or [other]
        # From the end, so that each optional item can only follow the one before it.
        more = "" if most is None else int(most) - len(items)
        tail = f'(", " {other}){{{max(0, least - len(items))},{more}}}' if more != 0 else ""
        for place in reversed(range(len(items))):
            separator = '", " ' if place else ""
            tail = f"({separator}{items[place]} {tail})" + ("" if place < least else "?")
        return self._rules.add(f'"[" {tail} "]"')

    def _object(self, schema: Json) -> str:
        """Keys in any order, each at most once: the rule's parameter has one bit for each key written."""
        listed = {name: each for name, each in schema.get("properties", {}).items() if each is not False}
        required = schema.get("required", [])
        names = required + [name for name in listed if name not in required]
        if len(names) > MAX_FREE_KEYS or (schema.keys() & _OWN_OBJECT_KEYWORDS and compiles(self._json_body(schema))):
            return self._json(schema)
        others: Schema = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        keys = [_literal(_literal(name) + ": ") for name in names]
        values = [self.rule(listed.get(name, others)) for name in names]
        rest = self._rules.reserve("rest")
        first = [] if required else ['"}"']
        more = [f'"}}" %if is_ones([0:{len(required)}])' if required else '"}"']
        for bit, (key, value) in enumerate(zip(keys, values, strict=True)):
            member = self._rules.add(f"{key} {value}")
            first.append(f"{member} {rest}::{hex(1 << bit)}")
            more.append(f'", " {member} {rest}::set_bit({bit}) %if bit_clear({bit})')
        if others is not False:
            key = self._rules.lexeme(f"{_ANY_KEY} & ~({' | '.join(keys)})" if keys else _ANY_KEY)
            member = self._rules.add(f"{key} {self.rule(others)}")
            if not keys:
                return self._rules.add(f'"{{" ({member} (", " {member})*)? "}}"')
            first.append(f"{member} {rest}::0x0")
            more.append(f'", " {member} {rest}::_')
        if keys:
            self._rules.define(f"{rest}::_", "\n    | ".join(more))
        return self._rules.add(" | ".join(f'"{{" {each}' for each in first))
