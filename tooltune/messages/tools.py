"""Reads a tool list as OpenAI, Anthropic, Gemini, Bedrock or MCP writes it."""

import marshal
import operator
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tooltune.messages.faults import BadRecord
from tooltune.messages.keys import first_of
from tooltune.messages.literals import read_list, unpack
from tooltune.schema import make_tool, normalise_parameters
from tooltune.trace import ANSWER, Json, Tool

HOSTED_TOOL_REMOVED = "hosted_tool_removed"

_SCHEMA_KEYS = (
    "parameters",
    "input_schema",
    "inputSchema",
    "parametersJsonSchema",
    "parameters_json_schema",
    "arguments",
)
# Objects beside the schema that are known not to be the schema.
_IGNORED = {
    *("annotations", "_meta", "meta", "metadata", "execution", "cache_control"),
    *("outputSchema", "output_schema", "response", "responses", "returns", "results"),
    *("responseJsonSchema", "response_json_schema", "providerOptions", "options"),
}
# Gemini names a tool that Google runs by its key alone.
_GOOGLE_TOOLS = {"googlesearch", "googlesearchretrieval", "googlemaps", "codeexecution", "urlcontext", "retrieval"}


def read_tools(value: Any, repairs: set[str], as_written: bool = True) -> tuple[Tool, ...]:
    """The function tools, each name once. Without `as_written`, only the normal form of a schema is kept."""
    tools: dict[str, Tool] = {}
    for entry in read_list(value, repairs, "invalid_tools"):
        for spec in _functions(entry, repairs):
            tool, made = _remembered_tool(marshal.dumps(spec, 2), as_written)
            repairs |= made
            if tool.name in tools:
                repairs.add("repeated_tool_removed")
            else:
                tools[tool.name] = tool
    return tuple(tools.values())


def are_same(tools: tuple[Tool, ...], others: tuple[Tool, ...]) -> bool:
    """Whether they are the very same objects, as a list that is read again gives them."""
    return len(tools) == len(others) and all(map(operator.is_, tools, others))


def _functions(entry: Json, repairs: set[str]) -> Iterator[Json]:
    if declared := first_of(entry, "functionDeclarations", "function_declarations"):
        yield from read_list(declared, repairs, "invalid_tools")
    elif spec := first_of(entry, "function", "toolSpec"):
        yield unpack(spec, repairs, "invalid_tools")
    elif _is_hosted(entry):
        repairs.add(HOSTED_TOOL_REMOVED)
    elif "cachePoint" not in entry:
        yield entry


def _is_hosted(entry: Json) -> bool:
    """A tool such as web search, which the vendor runs, and whose schema is not in the log."""
    if first_of(entry, *_SCHEMA_KEYS) is not None:
        return False
    if any(key.replace("_", "").lower() in _GOOGLE_TOOLS for key in entry):
        return True
    return entry.get("type") not in (None, "function")


@lru_cache(maxsize=2048)
def _remembered_tool(packed: bytes, as_written: bool) -> tuple[Tool, frozenset[str]]:
    """A data set offers each tool many times, and bringing a schema into normal form is slow."""
    repairs: set[str] = set()
    return _tool(marshal.loads(packed), repairs, as_written), frozenset(repairs)


def _tool(spec: Json, repairs: set[str], as_written: bool) -> Tool:
    name = spec.get("name")
    if not isinstance(name, str) or name in ("", ANSWER):
        raise BadRecord("invalid_tools", f"a tool needs a name other than {ANSWER}")
    given = unpack(first_of(spec, *_SCHEMA_KEYS), repairs, "invalid_tools")
    if given is None:
        _refuse_unread_schema(spec)
    elif "inputSchema" in spec and isinstance(given, dict) and given.keys() == {"json"}:  # Bedrock.
        given = unpack(given["json"], repairs, "invalid_tools")
    if isinstance(spec.get("required"), list) and isinstance(given, dict) and "required" not in given:
        wrapped = given if "properties" in given else {"properties": given}
        given = {**wrapped, "required": spec["required"]}
    description = str(spec.get("description") or "")
    tool = make_tool(name, description, given) if as_written else Tool(name, description, normalise_parameters(given))
    if given and tool.schema != given:
        repairs.add("schema_normalised")
    return tool


def _refuse_unread_schema(spec: Json) -> None:
    for key, value in spec.items():
        if value and isinstance(value, dict) and key not in _IGNORED:
            raise BadRecord("invalid_tools", f"{spec['name']} has no parameters, but has {key!r:.60}; rename that key")
