"""Turns the many dialects of tool schemas into JSON Schema, and checks values against it."""

import re
from collections.abc import Iterator
from typing import Any

from tooltune.trace import Json

_SPELLINGS = {
    "string": "string str text char date datetime time enum url",
    "integer": "integer int long short byte bigint int32 int64",
    "number": "number float double decimal",
    "boolean": "boolean bool",
    "array": "array list tuple set sequence iterable arraylist",
    "object": "object dict dictionary map mapping hashmap",
    "null": "null none nonetype",
}
_TYPES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_PYTHON: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
_ONE_SCHEMA = ("items", "additionalProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "$defs", "definitions")


def types_of(schema: Json) -> list[str]:
    kind = schema.get("type", [])
    return [kind] if isinstance(kind, str) else list(kind)


def normalise_parameters(parameters: Any) -> Json:
    """A tool's parameters as an object schema. Also takes xLAM's bare map from name to schema."""
    parameters = parameters or {}
    if not isinstance(parameters, dict):
        raise ValueError("parameters is not an object")
    wrapped = isinstance(parameters.get("type"), str) or isinstance(parameters.get("required"), list)
    if not wrapped and set(parameters) != {"properties"} and all(isinstance(v, dict) for v in parameters.values()):
        required = [name for name, spec in parameters.items() if _is_required(spec)]
        parameters = {"properties": parameters, "required": required}
    schema = normalise({**parameters, "type": "object"})
    return {"type": "object", "properties": {}, **schema}


def _is_required(spec: Json) -> bool:
    if isinstance(spec.get("required"), bool):
        return spec["required"]
    return "optional" not in str(spec.get("type", "")).lower() and "default" not in spec


def normalise(schema: Any) -> Json:
    if isinstance(schema, str):
        return _parse_type(schema)
    if not isinstance(schema, dict):
        return {}
    out = _parse_type(schema.get("type"))
    for key, value in schema.items():
        if key in ("type", "optional", "required") or (value is None and key not in ("default", "const")):
            continue
        if key in _SCHEMA_MAPS:
            out[key] = {name: normalise(spec) for name, spec in dict(value).items()}
        elif key in _SCHEMA_LISTS or (key == "items" and isinstance(value, list)):
            out["prefixItems" if key == "items" else key] = [normalise(spec) for spec in value]
        elif key in _ONE_SCHEMA:
            out[key] = value if isinstance(value, bool) else normalise(value)
        elif key != "description" or value:
            out[key] = str(value) if key == "description" else value
    if required := _required_names(schema):
        out["required"] = required
    return _mend_enum(out)


def _required_names(schema: Json) -> list[str]:
    properties = dict(schema.get("properties") or {})
    listed = schema["required"] if isinstance(schema.get("required"), list) else []
    flagged = [name for name, spec in properties.items() if isinstance(spec, dict) and spec.get("required") is True]
    return list(dict.fromkeys(name for name in listed + flagged if isinstance(name, str) and name in properties))


def _mend_enum(schema: Json) -> Json:
    """An enum that contradicts its type admits no value at all."""
    options, kinds = schema.get("enum"), types_of(schema)
    if not isinstance(options, list) or not options:
        schema.pop("enum", None)
    elif kinds and not any(type(option) in _PYTHON[kind] for option in options for kind in kinds):
        if kinds == ["array"]:
            schema["items"] = _mend_enum({**schema.get("items", {}), "enum": schema.pop("enum")})
        else:
            del schema["type"]
    return schema


def _parse_type(spelling: Any) -> Json:
    """Reads `str, optional`, `List[int]`, `Union[int, float]` and the like. An unknown type admits anything."""
    if isinstance(spelling, list):
        options = [_parse_type(part) for part in spelling]
        if not all(options):
            return {}
        kinds = list(dict.fromkeys(kind for option in options for kind in types_of(option)))
        merged = {key: value for option in options for key, value in option.items()}
        return {**merged, "type": kinds[0] if len(kinds) == 1 else kinds} if kinds else {}
    if not isinstance(spelling, str):
        return {}
    if spelling in _PYTHON:
        return {"type": spelling}
    match = re.match(r"\s*(\w+)\s*(?:\[(.*)\])?", spelling)
    if not match:
        return {}
    head, inner = match[1].lower(), list(_split_top_level(match[2] or ""))
    if head in ("union", "optional"):
        return _parse_type(inner)
    if head == "callable":
        return {"type": "string"}
    if _TYPES.get(head) == "array" and (items := _parse_type([part for part in inner if part != "..."])):
        return {"type": "array", "items": items}
    return {"type": _TYPES[head]} if head in _TYPES else {}


def _split_top_level(text: str) -> Iterator[str]:
    depth = start = 0
    for index, char in enumerate(text + ","):
        depth += (char == "[") - (char == "]")
        if char == "," and depth == 0 and index > start:
            yield text[start:index].strip()
            start = index + 1


def closed(schema: Json, top: bool = True) -> Json:
    """Forbids keys that an object does not list, unless it says that it takes more."""
    out = dict(schema)
    if schema.get("properties") or (top and not schema.keys() & {"$ref", *_SCHEMA_LISTS}):
        out["properties"] = {name: closed(spec, False) for name, spec in schema.get("properties", {}).items()}
        if "patternProperties" not in schema:
            out.setdefault("additionalProperties", False)
    if isinstance(schema.get("items"), dict):
        out["items"] = closed(schema["items"], False)
    return out


def violation(parameters: Json, arguments: Json) -> tuple[str, str] | None:
    """The first way in which the arguments break the schema, as a reason and a detail."""
    from jsonschema import Draft202012Validator
    from referencing import Registry

    try:
        # The empty registry keeps a $ref in the data from being fetched.
        error = next(Draft202012Validator(closed(parameters), registry=Registry()).iter_errors(arguments), None)
    except Exception as broken:  # A malformed keyword can fail in any way.
        return "invalid_schema", str(broken)[:200]
    if error is None:
        return None
    reasons = {"required": "missing_argument", "additionalProperties": "unknown_argument", "type": "wrong_type"}
    return reasons.get(str(error.validator), "invalid_value"), f"{error.json_path}: {error.message[:200]}"
