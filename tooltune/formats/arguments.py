"""What a tool's schema says of a call's arguments: the order of their keys, and their types."""

import ast
import json
import warnings
from typing import Any

from tooltune.schema import JSON_TYPES
from tooltune.trace import Json


def in_schema_order(value: Any, schema: Any, root: Json) -> Any:
    """A copy with the keys that the schema lists first, in its order. `tt_json` in common.jinja does the same."""
    if isinstance(value, list):
        inner = next((layer["items"] for layer in layers(schema, root) if isinstance(layer.get("items"), dict)), None)
        return [in_schema_order(item, inner, root) for item in value]
    if not isinstance(value, dict):
        return value
    known = fields(schema, root)
    names = [name for name in known if name in value] + [name for name in value if name not in known]
    return {name: in_schema_order(value[name], known.get(name), root) for name in names}


def fields(schema: Any, root: Json) -> Json:
    """Each property's schema by its name."""
    found: Json = {}
    for layer in layers(schema, root):
        if isinstance(layer.get("properties"), dict):
            for name, spec in layer["properties"].items():
                found.setdefault(name, spec)
    return found


def layers(schema: Any, root: Json, followed: set[str] | None = None) -> list[Json]:
    """The schema, and all that it names by $ref, allOf, anyOf and oneOf."""
    if not isinstance(schema, dict):
        return []
    followed = set() if followed is None else followed
    found = [schema]
    ref = schema.get("$ref")
    if isinstance(ref, str) and ref not in followed:
        followed.add(ref)
        found += layers(_pointed_at(ref, root), root, followed)
    for keyword in ("allOf", "anyOf", "oneOf"):
        for part in schema.get(keyword) or ():
            found += layers(part, root, followed)
    return found


def _pointed_at(ref: str, root: Json) -> Any:
    start, *steps = ref.split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def typed(text: str, schema: Any, root: Json) -> Any:
    """The value of an argument in a form that writes `7` and `"7"` alike. It stays text where text is all that fits."""
    allowed = _allowed_kinds(schema, root)
    if allowed == {"string"}:
        return text
    try:
        value = literal_value(text)
    except ValueError:
        return text
    kind = JSON_TYPES.get(type(value))
    if kind in (None, "string"):  # Text is written bare, so its quotation marks are part of it.
        return text
    # A number is read as one even where only a whole number fits, so that the mistake is scored as what it is.
    fits = kind in allowed or "string" not in allowed or (kind == "integer" and "number" in allowed)
    return value if fits else text


def _allowed_kinds(schema: Any, root: Json) -> set[str]:
    kinds: set[str] = set()
    for layer in layers(schema, root):
        declared = layer.get("type") or []
        kinds.update([declared] if isinstance(declared, str) else declared)
        kinds.update(JSON_TYPES.get(type(option), "string") for option in layer.get("enum") or ())
        if layer.get("nullable"):
            kinds.add("null")
    return kinds


def literal_value(text: str) -> Any:
    """Reads JSON, or the Python literal that some templates write in its place."""
    try:
        value = json.loads(text)
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text.strip())
        except (SyntaxError, TypeError, MemoryError) as error:
            raise ValueError("not a literal") from error
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except TypeError as error:
        raise ValueError("not a JSON value") from error
