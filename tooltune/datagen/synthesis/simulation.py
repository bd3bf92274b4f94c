"""Results for the calls that may not be run. The teacher plays the tool, in the shape and format of the seeds."""

import json
from collections.abc import Sequence
from typing import Any

from tooltune.datagen.synthesis.seeds import Action
from tooltune.datagen.teacher import ask_for_json
from tooltune.envs.environment import Asking
from tooltune.envs.questions import TEXT, list_of, object_of
from tooltune.inference.request import Sampling
from tooltune.tools.results import is_error, parsed
from tooltune.trace import Call, Json, Tool
from tooltune.utils.files import dumps

_TASK = (
    "You play a tool in a test. Give the result that it would return for the last call, in the form of its examples, "
    'and true to the calls before it. Make up any new id. Reply with JSON: {"result": the result}.'
)
_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 1500
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


def simulated(
    tool: Tool,
    call: Call,
    earlier: Sequence[Action],
    examples: Sequence[Action],
    output_schema: Json | None,
    fails: bool,
    seed: int,
) -> Asking[Action | None]:
    """`earlier` are this conversation's calls, and `examples` other results of the tool. None if there is no result."""
    alike = [each for each in examples if each.failed == fails][:_EXAMPLES]
    shape = _shape(parsed(alike[0].result)) if alike else {"type": "object"}
    if fails and not alike:
        shape = object_of(error=TEXT)
    elif output_schema and not alike and "$ref" not in dumps(output_schema):
        shape = output_schema
    lines = [f"The tool: {dumps(tool.as_written())}", f"Its result's schema: {dumps(shape)}"]
    lines += [f"An example: {line_of(each)}" for each in alike]
    lines += [f"Before, in this conversation: {line_of(each)}" for each in earlier]
    lines.append(f"The last call, which {'fails' if fails else 'succeeds'}: {call.name} {dumps(call.arguments)}")
    found = yield from ask_for_json(_TASK, "\n".join(lines), object_of(result=shape), Sampling(768, 0.7, seed=seed))
    if found is None or found["result"] in ({}, ""):
        return None
    value = found["result"]
    if not alike and isinstance(value, dict) and list(value) == ["result"]:  # How MCP wraps what is no object.
        value = value["result"]
    text = _formatted(value, alike[0].result if alike else None)
    return Action(call, text, fails) if fails or not is_error(text) else None


def line_of(action: Action) -> str:
    """A call and its result, for a prompt."""
    result = " ".join(action.result[:_EXAMPLE_CHARACTERS].split())
    return f"{action.call.name} {dumps(action.call.arguments)} gave {result}"


def _shape(value: Any) -> Json:
    """The schema of values like this one."""
    if isinstance(value, dict):
        return object_of(**{str(key): _shape(inner) for key, inner in value.items()})
    if isinstance(value, list):
        return list_of(_shape(value[0]) if value else {})
    return {"type": _TYPES[type(value)]} if type(value) in _TYPES else {}


def _formatted(value: Any, example: str | None) -> str:
    """In the first notation that writes the example as it is."""
    if isinstance(value, str):
        return value
    notations = [
        dumps,
        lambda each: json.dumps(each, ensure_ascii=False, separators=(",", ":")),
        lambda each: json.dumps(each, ensure_ascii=False, indent=2),
        repr,
    ]
    write = next((each for each in notations if example and each(parsed(example)) == example.strip()), dumps)
    return write(value)
