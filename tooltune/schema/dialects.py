"""Turns the many dialects of tool schemas into JSON Schema.

Adapters of the first release were trained on `normalise_parameters`, and saved evaluations are named by it, so what it
gives must never change. Where it loses something, `exact=True` keeps that.
"""

import re
from collections.abc import Iterator
from typing import Any

from tooltune.trace import Json, Tool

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
PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
# The narrowest type of each kind of value.
JSON_TYPES = {kinds[-1]: name for name, kinds in PYTHON_TYPES.items()}
BRANCHES = ("anyOf", "oneOf", "allOf")
SCHEMA_LISTS = (*BRANCHES, "prefixItems")
_ONE_SCHEMA = ("items", "additionalProperties")
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_MAY_BE_NULL = ("default", "const", "example")


def types_of(schema: Json) -> list[str]:
    """The schema's `type`, always as a list."""
    kind = schema.get("type", [])
    return [kind] if isinstance(kind, str) else list(kind)


def make_tool(name: str, description: str, given: Any) -> Tool:
    """A tool from parameters in any dialect. JSON Schema is kept as it was written; other dialects are translated."""
    parameters = normalise_parameters(given)
    if given is None:
        return Tool(name, description, parameters)
    if _is_object_schema(given):
        return Tool(name, description, parameters, given)
    translated = normalise_parameters(given, exact=True)
    return Tool(name, description, parameters, None if translated == parameters else translated)


def _is_object_schema(given: Any) -> bool:
    if not isinstance(given, dict) or given.get("type", "object") != "object":
        return False
    if given and _is_bare_map(given, exact=True):
        return False
    return _is_json_schema(given)


def _is_json_schema(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return isinstance(schema, bool)
    inner: list[Any] = []
    for key, value in schema.items():
        if not _is_standard(key, value):
            return False
        if key in _SCHEMA_MAPS:
            inner += value.values()
        elif key in SCHEMA_LISTS or key in _ONE_SCHEMA:
            inner += value if isinstance(value, list) else [value]
    return all(map(_is_json_schema, inner))


def _is_standard(keyword: str, value: Any) -> bool:
    """Whether JSON Schema would write this keyword so. Keywords that it does not know are allowed in it."""
    if keyword == "type":
        kinds = value if isinstance(value, list) else [value]
        return all(isinstance(kind, str) and kind in PYTHON_TYPES for kind in kinds)
    if keyword == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    if keyword == "description":
        return isinstance(value, str)
    if keyword in _SCHEMA_MAPS:
        return isinstance(value, dict)
    return keyword != "optional" and (value is not None or keyword in _MAY_BE_NULL)


def normalise_parameters(parameters: Any, exact: bool = False) -> Json:
    """A tool's parameters as an object schema. Also takes xLAM's bare map from name to schema."""
    parameters = parameters or {}
    if not isinstance(parameters, dict):
        raise ValueError("parameters is not an object")
    if _is_bare_map(parameters, exact):
        required = [name for name, spec in parameters.items() if _is_required(spec)]
        parameters = {"properties": parameters, "required": required}
    schema = normalise({**parameters, "type": "object"}, exact)
    return {"type": "object", "properties": {}, **schema}


def _is_bare_map(parameters: Json, exact: bool) -> bool:
    if not all(isinstance(spec, dict) for spec in parameters.values()):
        return False
    keywords = {*_SCHEMA_MAPS, "additionalProperties", "patternProperties"} if exact else {"properties"}
    return not ("properties" in parameters and parameters.keys() <= keywords)


def _is_required(spec: Json) -> bool:
    if isinstance(spec.get("required"), bool):
        return spec["required"]
    return "optional" not in str(spec.get("type", "")).lower() and "default" not in spec


def normalise(schema: Any, exact: bool = False) -> Json:
    """One schema, with JSON Schema's names for types, and its keywords in a fixed order."""
    if isinstance(schema, str):
        return _parse_type(schema, exact)
    if not isinstance(schema, dict):
        return {}
    out = _parse_type(schema.get("type"), exact)
    for key, value in schema.items():
        if key in ("type", "optional", "required") or (value is None and key not in ("default", "const")):
            continue
        if key in _SCHEMA_MAPS:
            out[key] = {name: normalise(spec, exact) for name, spec in dict(value).items()}
        elif key in SCHEMA_LISTS:
            out[key] = [normalise(spec, exact) for spec in value]
        elif key == "items" and isinstance(value, list):
            out["prefixItems"] = [normalise(spec, exact) for spec in value]
        elif key in _ONE_SCHEMA:
            out[key] = value if isinstance(value, bool) else normalise(value, exact)
        elif key != "description":
            out[key] = value
        elif value:
            out[key] = str(value)
    if required := _required_names(schema, exact):
        out["required"] = required
    return mend_enum(out)


def _required_names(schema: Json, exact: bool) -> list[str]:
    if "required" not in schema and "properties" not in schema:
        return []
    properties = dict(schema.get("properties") or {})
    listed = schema["required"] if isinstance(schema.get("required"), list) else []
    flagged = [name for name, spec in properties.items() if isinstance(spec, dict) and spec.get("required") is True]
    names = dict.fromkeys(name for name in listed + flagged if isinstance(name, str))
    # A branch may require a key that its parent lists, and a parent one that its branches list.
    listed_elsewhere = exact and ("properties" not in schema or bool(schema.keys() & {"$ref", *BRANCHES}))
    return [name for name in names if name in properties or (name and listed_elsewhere)]


def mend_enum(schema: Json) -> Json:
    """An enum that contradicts its type admits no value at all. This changes the schema in place."""
    if "enum" not in schema:
        return schema
    options = schema["enum"]
    kinds = types_of(schema)
    if not isinstance(options, list) or not options:
        del schema["enum"]
    elif kinds and not any(type(option) in PYTHON_TYPES[kind] for option in options for kind in kinds):
        if kinds == ["array"]:
            schema["items"] = mend_enum({**schema.get("items", {}), "enum": schema.pop("enum")})
        else:
            del schema["type"]
    return schema


def _parse_type(spelling: Any, exact: bool) -> Json:
    """Reads `str, optional`, `List[int]`, `Union[int, float]` and the like. An unknown type admits anything."""
    if isinstance(spelling, list):
        return _union([_parse_type(part, exact) for part in spelling])
    if not isinstance(spelling, str):
        return {}
    if spelling in PYTHON_TYPES:
        return {"type": spelling}
    if exact:
        spelling = _in_bracket_form(spelling)
    match = re.match(r"\s*(\w+)\s*(?:\[(.*)\])?", spelling)
    if not match:
        return {}
    head = match[1].lower()
    inner = list(_split_top_level(match[2] or "", ","))
    if head == "optional" and exact and inner:
        inner.append("null")
    if head in ("union", "optional"):
        return _parse_type(inner, exact)
    if head == "callable":
        return {"type": "string"}
    if _TYPES.get(head) == "array" and (items := _parse_type([part for part in inner if part != "..."], exact)):
        return {"type": "array", "items": items}
    return {"type": _TYPES[head]} if head in _TYPES else {}


def _in_bracket_form(spelling: str) -> str:
    """`str | int` as `Union[str, int]`, and `string[]` as `List[string]`."""
    spelling = next(_split_top_level(spelling, ","), "")  # Without a remark such as ", optional".
    options = list(_split_top_level(spelling.replace(" or ", "|"), "|"))
    if len(options) > 1:
        return f"Union[{', '.join(options)}]"
    if spelling.endswith("[]"):
        return f"List[{spelling.removesuffix('[]')}]"
    return spelling


def _union(options: list[Json]) -> Json:
    if not options or not all(options):
        return {}
    kinds = list(dict.fromkeys(kind for option in options for kind in types_of(option)))
    merged = {key: value for option in options for key, value in option.items()}
    return {**merged, "type": kinds[0] if len(kinds) == 1 else kinds}


def _split_top_level(text: str, separator: str) -> Iterator[str]:
    depth = 0
    start = 0
    for index, char in enumerate(text + separator):
        if char == "[":
            depth += 1
        elif char == "]":
            depth -= 1
        elif char == separator and depth == 0 and index > start:
            yield text[start:index].strip()
            start = index + 1
