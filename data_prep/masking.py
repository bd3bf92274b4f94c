"""Function masking: random names, so that a model must read the descriptions."""

import re
import string
from dataclasses import replace
from random import Random

from tooltune.files import dumps
from tooltune.trace import Call, Json, Tool, Trace, Turn

# With any of these, a parameter's name also stands somewhere other than in `properties` and `required`.
_NAMES_ELSEWHERE = {
    *("$ref", "anyOf", "oneOf", "allOf", "not", "if", "examples"),
    *("dependentRequired", "dependentSchemas", "dependencies", "propertyNames"),
}
_POINTS_AT_PARAMETERS = re.compile(r'"\$ref": "#(/properties/|")')


def mask(trace: Trace, rng: Random) -> Trace:
    """Random names for tools and parameters. One with no description keeps its name, which is all that it has."""
    taken = {tool.name for tool in trace.tools}

    def fresh() -> str:
        while (name := "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 7)))) in taken:
            pass
        taken.add(name)
        return name

    names = {tool.name: fresh() for tool in trace.tools if tool.description}
    keys = {tool.name: {key: fresh() for key in _maskable(tool)} for tool in trace.tools}
    tools = tuple(_masked_tool(tool, names.get(tool.name, tool.name), keys[tool.name]) for tool in trace.tools)
    return Trace(trace.id, tools, tuple(_masked_turn(turn, names, keys) for turn in trace.turns))


def _maskable(tool: Tool) -> list[str]:
    if tool.schema.keys() & _NAMES_ELSEWHERE or _POINTS_AT_PARAMETERS.search(dumps(tool.schema)):
        return []
    listed = tool.schema.get("properties", {})
    return [key for key, spec in tool.parameters["properties"].items() if spec.get("description") and key in listed]


def _masked_tool(tool: Tool, name: str, keys: dict[str, str]) -> Tool:
    def masked(schema: Json) -> Json:
        schema = dict(schema) if name == tool.name else _untitled(schema)
        if "properties" in schema:
            listed = {key: _untitled(spec) if key in keys else spec for key, spec in schema["properties"].items()}
            schema["properties"] = {keys.get(key, key): spec for key, spec in listed.items()}
        if "required" in schema:
            schema["required"] = [keys.get(key, key) for key in schema["required"]]
        return schema

    written = None if tool.written is None else masked(tool.written)
    return Tool(name, tool.description, masked(tool.parameters), written)


def _untitled(schema: Json) -> Json:
    """pydantic's titles repeat the names that are being hidden."""
    return {key: value for key, value in schema.items() if key != "title"}


def _masked_turn(turn: Turn, names: dict[str, str], keys: dict[str, dict[str, str]]) -> Turn:
    calls = []
    thought = turn.thought
    for call in turn.calls:
        name = names.get(call.name, call.name)
        renamed = keys.get(call.name, {})
        calls.append(Call(name, {renamed.get(key, key): value for key, value in call.arguments.items()}))
        thought = re.sub(rf"(?<!\w){re.escape(call.name)}(?!\w)", name.replace("\\", r"\\"), thought)
    return replace(turn, calls=tuple(calls), thought=thought)
