"""Tells whether a request's tool is still one whose training text the Modelfile holds.

Each tool has a signature: all that Ollama passes on about it, as one text. `SIGNATURE` works it out in the template,
and `signature` works out the same text here.
"""

import json
import re
from decimal import Decimal
from typing import Any

from tooltune.exporting.ollama.go_template import action, block
from tooltune.trace import Json, Tool

# Ollama's name for each keyword of a property, in the order in which it writes them as JSON.
_FIELDS = {
    "anyOf": "AnyOf",
    "type": "Type",
    "items": "Items",
    "description": "Description",
    "enum": "Enum",
    "properties": "Properties",
    "required": "Required",
}


def _adding(label: str, value: str) -> list[str]:
    return block(f"with {value}", action(f'$seen = print $seen "|{label}" (json .)'))


# Sets $seen for $tool.
SIGNATURE = [
    *action("$seen := json $tool.Function.Name"),
    *_adding("description", "$tool.Function.Description"),
    *_adding("$defs", "$tool.Function.Parameters.Defs"),
    *_adding("required", "$tool.Function.Parameters.Required"),
    *block(
        "range $name, $spec := $tool.Function.Parameters.Properties",
        action('$seen = print $seen "|" (json $name)')
        + [line for key, field in _FIELDS.items() for line in _adding(key, f"$spec.{field}")],
    ),
]


def signature(tool: Tool) -> str:
    schema = tool.schema
    whole = {"description": tool.description, "$defs": _sorted(schema.get("$defs")), "required": schema.get("required")}
    parts = [_as_go_writes(tool.name), *(key + _as_go_writes(value) for key, value in whole.items() if value)]
    for name, spec in sorted((schema.get("properties") or {}).items()):
        kept = [(key, value) for key, value in _passed_on(spec).items() if value or key == "properties"]
        parts += [_as_go_writes(name), *(key + _as_go_writes(value) for key, value in kept)]
    return "|".join(parts)


def _passed_on(spec: Any) -> Json:
    """What is left of a property's schema. Under `items` Ollama keeps everything, with sorted keys."""
    spec = spec if isinstance(spec, dict) else {}
    kept = {key: spec[key] for key in _FIELDS if spec.get(key) not in (None, "", [])}
    for key, value in kept.items():
        if key == "anyOf":
            kept[key] = [_passed_on(option) for option in value]
        elif key == "properties":
            kept[key] = {name: _passed_on(each) for name, each in value.items()}
        elif key == "type" and isinstance(value, list) and len(value) == 1:
            kept[key] = value[0]
        else:
            kept[key] = _sorted(value)
    return kept


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(each) for key, each in sorted(value.items())}
    return [_sorted(each) for each in value] if isinstance(value, list) else value


def _as_go_writes(value: Any) -> str:
    """JSON with no spaces, with HTML's characters escaped, and with every number as a float."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_as_go_writes(key)}:{_as_go_writes(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_go_writes, value)) + "]"
    if type(value) in (int, float):
        number = Decimal(repr(float(value))).normalize()
        return format(number, "f" if not value or 1e-6 <= abs(value) < 1e21 else "e")
    return re.sub("[<>&\u2028\u2029]", lambda char: f"\\u{ord(char[0]):04x}", json.dumps(value, ensure_ascii=False))
