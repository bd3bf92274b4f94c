"""Writes a schema for llguidance, less the keywords that it cannot compile. Those go unenforced."""

import json
from functools import lru_cache
from typing import Any

from tooltune.trace import Json

_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "coerce_one_of": True,
    "lenient": True,
    "json_allow_general_unicode_escapes": True,
}
# Limits that can fail to compile: a pattern with a lookahead, a 64-bit bound, a step of many digits.
_LIMITS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "enum", "const"),
    *("minLength", "maxLength", "pattern", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_AS_THEY_ARE = ("type", "required")
_ONE_SCHEMA = ("items", "additionalProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs")


def json_rule(schema: Json) -> str:
    """The body of a Lark rule for values of this schema, which must be in the form that `closed` gives."""
    return _body(_enforceable(schema))


def compiles(body: str) -> bool:
    return _compiles(f"start: {body}")


@lru_cache(maxsize=4096)
def _compiles(grammar: str) -> bool:
    from llguidance import LLMatcher

    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar)
    return not is_error


def _body(schema: Json) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _OPTIONS})


def _enforceable(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    out = {key: schema[key] for key in _AS_THEY_ARE if key in schema}
    for key in _LIMITS:
        if key in schema and (_is_plain_choice(key, schema) or compiles(_body({**out, key: schema[key]}))):
            out[key] = schema[key]
    for key, value in schema.items():
        if key in _ONE_SCHEMA:
            out[key] = _enforceable(value)
        elif key in _SCHEMA_LISTS:
            out[key] = [_enforceable(each) for each in value]
        elif key in _SCHEMA_MAPS:
            out[key] = {name: _enforceable(each) for name, each in value.items()}
        elif key == "$ref" and value.startswith("#/$defs/"):
            out[key] = value
    return out


def _is_plain_choice(key: str, schema: Json) -> bool:
    """By far the commonest limit, and one that always compiles."""
    return key == "enum" and schema.get("type") == "string" and all(isinstance(each, str) for each in schema[key])
