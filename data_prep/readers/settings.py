"""What a request says beside its messages, wherever a log keeps that: the tools, and whether a call was forced."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tooltune.messages.faults import BadRecord, Dropped
from tooltune.messages.keys import first_of
from tooltune.messages.literals import unpack
from tooltune.trace import Json, Tool, Turn

# Where gateways and tracing tools put the rest of a request.
PLACES = ("model_parameters", "modelParameters", "invocation_params", "optional_params", "params", "kwargs", "metadata")
_TOOL_KEYS = ("tools", "functions", "tool_definitions", "available_tools", "function_tools")
_CHOICE_KEYS = ("tool_choice", "toolChoice", "function_call")
_MARKS_A_TOOL = {"parameters", "input_schema", "inputSchema", "parameters_json_schema", "description"}
# With such a tool, a model that must call can still choose to do nothing but answer.
_ANSWERS = re.compile(r"final|finish|answer|respon|reply|submit|complete|done|message_?user|speak|say|talk", re.I)


def _opened(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(BadRecord):
            return unpack(value, set(), "malformed_record")
    return value


def is_definition(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if value.keys() & {"function_declarations", "functionDeclarations", "toolSpec"}:
        return True
    spec = value["function"] if isinstance(value.get("function"), dict) else value
    return "name" in spec and "arguments" not in spec and (spec is not value or bool(spec.keys() & _MARKS_A_TOOL))


def definitions(value: Any) -> list[Json] | None:
    """The value as a tool list, if it is one. Under the same key, a log may list only the names."""
    if not value:
        return None
    return _definitions_in_text(value) if isinstance(value, str) else _definitions(value)


@lru_cache(maxsize=16)
def _definitions_in_text(text: str) -> list[Json] | None:
    """Span after span repeats one tool list, which is most of what there is to parse."""
    return _definitions(_opened(text))


def _definitions(value: Any) -> list[Json] | None:
    items = [_opened(item) for item in value] if isinstance(value, list) else []
    return items if any(map(is_definition, items)) and all(isinstance(item, dict) for item in items) else None


def settings_in(*places: Any) -> Json:
    """The `tools`, `tool_choice` and `instructions`, each from the first place that has it."""
    found: Json = {}
    for place in map(_opened, reversed(places)):
        if isinstance(place, dict):
            tools = next(filter(None, (definitions(place.get(key)) for key in _TOOL_KEYS)), [])
            must_call = "required" if place.get("allow_text_output") is False else None  # Pydantic AI's
            here = {
                "tools": tools + (definitions(place.get("output_tools")) or []),
                "tool_choice": first_of(place, *_CHOICE_KEYS) or must_call,
                "instructions": first_of(place, "instructions", "system_instruction"),
            }
            found |= {key: value for key, value in here.items() if value}
    return found


def tool_choice(settings: Json) -> str | None:
    """`none`, `required` or `named`, in any vendor's spelling. None where the model was free."""
    config = first_of(settings, "toolConfig", "tool_config")
    gemini = first_of(config, "functionCallingConfig", "function_calling_config") if isinstance(config, dict) else None
    choice = _opened(gemini or first_of(settings, *_CHOICE_KEYS))
    if isinstance(choice, dict):
        if choice.keys() & {"function", "name", "toolName", "tool"}:
            return "named"
        allowed = choice.get("allowed_tools") if isinstance(choice.get("allowed_tools"), dict) else choice
        choice = first_of(allowed or {}, "mode", "type") or next(iter(choice), None)
    name = str(choice or "auto").lower()
    return None if name in ("auto", "validated", "mode_unspecified") else {"any": "required"}.get(name, name)


def forcing(choice: str | None, tools: tuple[Tool, ...], reply: Turn) -> Dropped | None:
    """Why the reply shows no choice of the model's, if it does not."""
    if not choice or not tools or (choice == "none") == bool(reply.calls):
        return None
    if choice == "required" and len(tools) > 1 and any(_ANSWERS.search(tool.name) for tool in tools):
        return None
    return Dropped("forced_choice", f"tool_choice was {choice if choice in ('none', 'required') else 'one tool'}")
