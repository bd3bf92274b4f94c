"""Checks each target call against its tool, after repairs that need no guess."""

import json
import math
import re
from dataclasses import replace
from typing import Any

from tooltune.data_prep.ledger import Draft, Dropped, Ledger
from tooltune.files import dumps
from tooltune.schema import types_of, violation
from tooltune.trace import Call, Json, Tool

# No leading zeros: "007" is a code, not a number.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][+-]?\d{1,3})?", re.ASCII)
# Another format's call, which would otherwise be taught as an answer in words.
_CALL_AS_TEXT = re.compile(r"(<tool_call>|<functioncall>|\nAction Input:)\s*\{|\A\s*\[[\w. -]+\((\w+=|\)\])")


def repair(draft: Draft, ledger: Ledger) -> None:
    for index in draft.trace.targets:
        turn = draft.trace.turns[index]
        tools = {tool.name: tool for tool in draft.trace.tools}
        repairs: set[str] = set()
        results = [_mended(call, tools, repairs) for call in turn.calls]
        calls = tuple(result for result in results if isinstance(result, Call))
        if not turn.calls and _CALL_AS_TEXT.search(turn.content):
            ledger.refuse(draft, index, Dropped("call_as_text", f"the reply is an unparsed call: {turn.content!r:.80}"))
        elif len(calls) < len(results):
            ledger.refuse(draft, index, next(result for result in results if isinstance(result, Dropped)))
        elif repairs:
            turns = (*draft.trace.turns[:index], replace(turn, calls=calls), *draft.trace.turns[index + 1 :])
            draft.trace = replace(draft.trace, tools=tuple(tools.values()), turns=turns)
            draft.records[index].repairs |= repairs


def _mended(call: Call, tools: dict[str, Tool], repairs: set[str]) -> Call | Dropped:
    if call.name not in tools:
        longer = [name for name in tools if call.name and re.search(rf"[\W_]{re.escape(call.name)}$", name)]
        if len(longer) != 1:
            return Dropped("unknown_tool", f"{call.name!r:.80} is not offered")
        repairs.add("name_from_suffix")
        call = replace(call, name=longer[0])
    tool = tools[call.name]
    arguments, parameters = _fit(call.arguments, tool.parameters, repairs)
    if problem := violation(parameters, arguments):
        return Dropped(problem[0], f"{call.name}: {problem[1]}")
    tools[call.name] = replace(tool, parameters=parameters)
    return Call(call.name, arguments)


def _fit(value: Any, schema: Json, repairs: set[str]) -> tuple[Any, Json]:
    """Returns the value and the schema. Where the call is right and the schema too narrow, the schema gives way."""
    kinds = types_of(schema)
    if isinstance(value, dict) and "properties" in schema:
        properties, value = dict(schema["properties"]), dict(value)
        for name in value.keys() & properties.keys():
            if value[name] is None and name not in schema.get("required", ()):
                properties[name] = _nullable(properties[name], repairs)
            else:
                value[name], properties[name] = _fit(value[name], properties[name], repairs)
        return value, {**schema, "properties": properties}
    if isinstance(value, list) and isinstance(schema.get("items"), dict):
        items, fitted = schema["items"], []
        for item in value:
            item, items = _fit(item, items, repairs)
            fitted.append(item)
        return fitted, {**schema, "items": items}
    if isinstance(value, str) and "string" not in kinds:
        value = _from_string(value, kinds, repairs)
    elif type(value) in (int, bool) and kinds == ["string"]:
        repairs.add("value_to_string")
        value = dumps(value)
    if type(value) is float and "integer" in kinds and "number" not in kinds:
        if value.is_integer() and abs(value) < 2**53:
            repairs.add("whole_float_to_integer")
            return int(value), schema
        # ToolBench calls every number an integer.
        repairs.add("integer_widened_to_number")
        widened = ["number" if kind == "integer" else kind for kind in kinds]
        return value, {**schema, "type": widened if len(widened) > 1 else "number"}
    return value, schema


def _from_string(text: str, kinds: list[str], repairs: set[str]) -> Any:
    if {"integer", "number"} & set(kinds) and _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        repairs.add("string_to_number")
        return json.loads(text)
    if "boolean" in kinds and text.lower() in ("true", "false"):
        repairs.add("string_to_boolean")
        return text.lower() == "true"
    return text


def _nullable(schema: Json, repairs: set[str]) -> Json:
    wider = dict(schema)
    if "null" not in (types_of(schema) or ["null"]):
        wider["type"] = [*types_of(schema), "null"]
    if None not in schema.get("enum", [None]):
        wider["enum"] = [*schema["enum"], None]
    if wider != schema:
        repairs.add("null_allowed")
    return wider
