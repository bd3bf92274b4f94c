"""Fits a call's values to its schema, where that needs no guess. A schema too narrow for a right call gives way."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from tooltune.schema import JSON_TYPES
from tooltune.schema.dialects import mend_enum, types_of
from tooltune.schema.references import References
from tooltune.trace import Json
from tooltune.utils.files import dumps

# No leading zeros: "007" is a code, not a number.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][+-]?\d{1,3})?", re.ASCII)
_MAX_CHOICES = 64
_NEITHER_TEXT_NOR_NULL = ("integer", "boolean", "array", "object")

# One way through a schema's unions: the schemas that then all apply to the value.
Choice = list[Json]


def fit(arguments: Json, schema: Json, repairs: set[str]) -> tuple[Json, Json]:
    """Gives the arguments, and the schema, which is the same object unless it had to be widened."""
    fitter = _Fitter(schema, repairs)
    fitted = fitter.fitted(arguments, [schema])
    return fitted, _rebuilt(schema, fitter.widenings) if fitter.widenings else schema


class _Fitter:
    def __init__(self, root: Json, repairs: set[str]) -> None:
        self._references = References(root)
        self._repairs = repairs
        # By the id of the schema to widen, which may stand anywhere, also behind a reference.
        self.widenings: dict[int, list[Callable[[Json], Json]]] = {}

    def fitted(self, value: Any, schemas: list[Any]) -> Any:
        if len(schemas) == 1 and _has_plain_type(value, schemas[0]):
            return value
        choices = self._choices(schemas)
        if isinstance(value, dict):
            return self._object(value, _shared([choice for choice in choices if _takes_object(choice, value)]))
        if isinstance(value, list):
            facets = _shared([choice for choice in choices if _takes(choice, "array")])
            return [self.fitted(item, _item_schemas(facets, place)) for place, item in enumerate(value)]
        return self._scalar(value, choices)

    def _choices(self, schemas: list[Any], decided: frozenset[tuple[int, str]] = frozenset()) -> list[Choice]:
        facets = self._references.facets(schemas)
        for facet in facets:
            for keyword in ("anyOf", "oneOf"):
                if not facet.get(keyword) or (id(facet), keyword) in decided:
                    continue
                choices: list[Choice] = []
                for branch in facet[keyword]:
                    choices += self._choices([*facets, branch], decided | {(id(facet), keyword)})
                    if len(choices) > _MAX_CHOICES:
                        return [facets]
                return choices
        return [facets]

    def _object(self, value: Json, facets: Choice) -> Json:
        required = {name for facet in facets for name in facet.get("required", ())}
        fitted = {}
        for name, item in value.items():
            listed = [facet["properties"][name] for facet in facets if name in facet.get("properties", ())]
            if item is None and name not in required:
                self._allow_null(listed)
            others = [facet.get("additionalProperties") for facet in facets if "patternProperties" not in facet]
            fitted[name] = self.fitted(item, listed or others)
        return fitted

    def _scalar(self, value: Any, choices: list[Choice]) -> Any:
        def taken(kind: str) -> bool:
            return any(_takes(choice, kind) for choice in choices)

        if value is None or taken(JSON_TYPES[type(value)]):
            return value
        if isinstance(value, str):
            value = self._from_string(value, taken("integer"), taken("boolean"))
        elif type(value) is not float and taken("string") and not any(map(taken, _NEITHER_TEXT_NOR_NULL)):
            self._repairs.add("value_to_string")
            return dumps(value)
        if type(value) is float and taken("integer") and not taken("number"):
            if value.is_integer() and abs(value) < 2**53:
                self._repairs.add("whole_float_to_integer")
                return int(value)
            # ToolBench calls every number an integer.
            self._repairs.add("integer_widened_to_number")
            for facet in (facet for choice in choices for facet in choice if "integer" in types_of(facet)):
                self.widenings.setdefault(id(facet), []).append(_with_fractions)
        return value

    def _from_string(self, text: str, takes_number: bool, takes_boolean: bool) -> Any:
        if takes_number and _NUMBER.fullmatch(text) and math.isfinite(float(text)):
            self._repairs.add("string_to_number")
            return json.loads(text)
        if takes_boolean and text.lower() in ("true", "false"):
            self._repairs.add("string_to_boolean")
            return text.lower() == "true"
        return text

    def _allow_null(self, schemas: list[Any]) -> None:
        for schema in schemas:
            if not any(map(_takes_null, self._choices([schema]))):
                self._repairs.add("null_allowed")
                self.widenings.setdefault(id(schema), []).append(_with_null)


def _has_plain_type(value: Any, schema: Any) -> bool:
    """By far the commonest case: a string, number or boolean, under a schema of just that type."""
    is_scalar = isinstance(value, str | int | float)
    return is_scalar and isinstance(schema, dict) and schema.get("type") == JSON_TYPES[type(value)]


def _takes(choice: Choice, kind: str) -> bool:
    for facet in choice:
        kinds = types_of(mend_enum(dict(facet)) if "enum" in facet else facet)
        if kinds and kind not in kinds and not (kind == "integer" and "number" in kinds):
            return False
    return True


def _takes_null(choice: Choice) -> bool:
    if any(facet.get("nullable") is True for facet in choice):
        return True
    listed = all(None in (facet.get("enum") or [None]) and facet.get("const") is None for facet in choice)
    return listed and _takes(choice, "null")


def _takes_object(choice: Choice, value: Json) -> bool:
    """Tells the branches of a union apart by their required keys and their tags."""
    for facet in choice:
        listed = facet.get("properties", {})
        if any(name in listed and name not in value for name in facet.get("required", ())):
            return False
        tags = {name: spec["const"] for name, spec in listed.items() if isinstance(spec, dict) and "const" in spec}
        if any(value.get(name, tag) != tag for name, tag in tags.items()):
            return False
    return _takes(choice, "object")


def _shared(choices: list[Choice]) -> Choice:
    """The schemas that apply whichever of these choices is meant."""
    if not choices:
        return []
    return [facet for facet in choices[0] if all(any(facet is each for each in other) for other in choices[1:])]


def _item_schemas(facets: Choice, place: int) -> list[Any]:
    schemas = []
    for facet in facets:
        items = facet.get("items")
        leading = items if isinstance(items, list) else facet.get("prefixItems", [])
        schemas.append(leading[place] if place < len(leading) else items)
    return schemas


def _with_fractions(schema: Json) -> Json:
    kinds = ["number" if kind == "integer" else kind for kind in types_of(schema)]
    return {**schema, "type": kinds if len(kinds) > 1 else "number"}


def _with_null(schema: Json) -> Json:
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "const"}:
        notes: Json = {key: schema[key] for key in ("title", "description", "default") if key in schema}
        rest = {key: value for key, value in schema.items() if key not in notes}
        return {"anyOf": [rest, {"type": "null"}], **notes}
    wider = mend_enum(dict(schema))
    if "null" not in (types_of(wider) or ["null"]):
        wider["type"] = [*types_of(wider), "null"]
    if None not in wider.get("enum", [None]):
        wider["enum"] = [*wider["enum"], None]
    return wider


def _rebuilt(value: Any, widenings: dict[int, list[Callable[[Json], Json]]]) -> Any:
    if isinstance(value, list):
        return [_rebuilt(item, widenings) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: _rebuilt(item, widenings) for key, item in value.items()}
    for widen in dict.fromkeys(widenings.get(id(value), ())):
        schema = widen(schema)
    return schema
