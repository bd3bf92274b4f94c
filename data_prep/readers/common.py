"""Pieces that every reader uses."""

from collections.abc import Iterable, Iterator
from typing import Any

from tooltune.data_prep.ledger import BadRecord
from tooltune.data_prep.literals import DECODER, check_value, unpack
from tooltune.files import dumps
from tooltune.schema import normalise_parameters
from tooltune.trace import ANSWER, Call, Tool

_ROLES = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt model bot",
    "tool": "tool function observation ipython function_response tool_response",
    "call": "function_call tool_call",
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases.split()}


def read_role(role: Any) -> str:
    if (known := _ROLE_OF.get(str(role).strip().lower())) is None:
        raise BadRecord("unknown_role", f"{role!r:.40}")
    return known


def read_text(content: Any) -> str:
    """Text from a string or content parts. A tool's result may also be any JSON value."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and content and all(_is_part(part) for part in content):
        if other := [part["type"] for part in content if not isinstance(part.get("text"), str)]:
            raise BadRecord("not_text", f"a content part of type {other[0]}")
        return "\n".join(part["text"] for part in content)
    return dumps(content)


def _is_part(part: Any) -> bool:
    kinds = ("text", "input_text", "output_text", "image_url", "image", "input_image", "input_audio", "audio", "file")
    return isinstance(part, dict) and part.get("type") in kinds


def read_list(value: Any, repairs: set[str], reason: str) -> list[Any]:
    value = unpack(value, repairs, reason)
    items = value if isinstance(value, list) else [] if value is None else [value]
    items = [unpack(item, repairs, reason) for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord(reason, "expected a list of objects")
    return items


def read_tools(value: Any, repairs: set[str]) -> tuple[Tool, ...]:
    tools: dict[str, Tool] = {}
    for entry in read_list(value, repairs, "invalid_tools"):
        spec = unpack(entry.get("function", entry), repairs, "invalid_tools")
        if not isinstance(spec.get("name"), str) or spec["name"] in ("", ANSWER):
            raise BadRecord("invalid_tools", f"a tool needs a name other than {ANSWER}")
        given = next((spec[key] for key in ("parameters", "input_schema", "arguments") if key in spec), None)
        given = unpack(given, repairs, "invalid_tools")
        if isinstance(spec.get("required"), list) and isinstance(given, dict) and "required" not in given:
            given = {**(given if "properties" in given else {"properties": given}), "required": spec["required"]}
        tool = Tool(spec["name"], str(spec.get("description") or ""), normalise_parameters(given))
        if given and tool.parameters != given:
            repairs.add("schema_normalised")
        if tools.setdefault(tool.name, tool) is not tool:
            repairs.add("repeated_tool_removed")
    return tuple(tools.values())


def read_call(value: Any, repairs: set[str]) -> Call:
    spec = unpack(value.get("function", value), repairs, "invalid_call")
    if not isinstance(spec.get("name"), str):
        raise BadRecord("invalid_call", "a call has no name")
    if "arguments" not in spec and (stray := spec.keys() - {"name", "parameters", "args", "id", "type"}):
        raise BadRecord("invalid_call", f"a call has no arguments, but has {min(stray)!r}")
    arguments = next((spec[key] for key in ("arguments", "parameters", "args") if key in spec), None)
    for _ in range(2):  # Some templates encode the arguments twice.
        arguments = unpack(arguments, repairs, "unreadable_arguments")
    if arguments is not None and not isinstance(arguments, dict):
        raise BadRecord("unreadable_arguments", f"{arguments!r:.80} is not an object")
    return Call(spec["name"], arguments or {})


def read_calls(value: Any, repairs: set[str]) -> tuple[Call, ...]:
    return tuple(read_call(entry, repairs) for entry in read_list(value, repairs, "unreadable_arguments"))


def json_values(text: str) -> Iterator[Any]:
    """The JSON values that stand one after another at the start of the text."""
    while (text := text.lstrip()).startswith(("{", "[")):
        value, end = DECODER.raw_decode(text)
        yield check_value(value)
        text = text[end:]


def flattened(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]
