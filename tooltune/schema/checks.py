"""Checks values against a schema, with ECMA patterns in bounded time, and decimal steps."""

import json
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from tooltune.schema.closing import closed
from tooltune.trace import Json

# Processor time for one match. A match that needs more is backtracking without end.
_PATTERN_SECONDS = 0.2
_REASONS = {"required": "missing_argument", "additionalProperties": "unknown_argument", "type": "wrong_type"}
_ECMA_ONLY = re.compile(r"\\u\{(?P<code>[0-9a-fA-F]+)\}|\\k<(?P<group>\w+)>|(?P<anything>\[\^\])|\\.")


def violation(parameters: Json, arguments: Json) -> tuple[str, str] | None:
    """The first way in which the arguments break the schema, as a reason and a detail."""
    try:
        error = next(_validator_for(json.dumps(parameters)).iter_errors(arguments), None)
    except TimeoutError as slow:
        return "slow_pattern", str(slow)[:200]
    except Exception as broken:  # A malformed keyword can fail in any way.
        return "invalid_schema", str(broken)[:200]
    if error is None:
        return None
    error = _cause(error)
    return _REASONS.get(str(error.validator), "invalid_value"), f"{error.json_path}: {error.message[:200]}"


@lru_cache(maxsize=1024)
def _validator_for(schema: str) -> Draft202012Validator:
    """By the schema's text, since a log offers the same few tools again and again."""
    # The empty registry keeps a $ref in the data from being fetched.
    return _validator_class()(closed(json.loads(schema)), registry=Registry())


def _cause(error: ValidationError) -> ValidationError:
    """For a union, the error in the branch that comes closest to the value."""
    if not error.context:
        return error
    branches: dict[Any, list[ValidationError]] = {}
    for inner in error.context:
        branches.setdefault(inner.relative_schema_path[0] if inner.relative_schema_path else None, []).append(inner)

    def distance(errors: list[ValidationError]) -> tuple[bool, int]:
        return any(each.validator == "type" and not each.relative_path for each in errors), len(errors)

    return _cause(min(branches.values(), key=distance)[0])


def _translated(match: re.Match[str]) -> str:
    if match["code"]:
        return rf"\U{int(match['code'], 16):08x}"
    if match["group"]:
        return f"(?P={match['group']})"
    return r"[\s\S]" if match["anything"] else match[0]


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(_ECMA_ONLY.sub(_translated, pattern))


def _matches(pattern: str, text: str) -> bool:
    try:
        return _compiled(pattern).search(text, timeout=_PATTERN_SECONDS) is not None
    except TimeoutError as error:
        raise TimeoutError(f"the pattern {pattern!r} takes too long on {text!r:.60}") from error


def _pattern(validator: Draft202012Validator, pattern: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Draft202012Validator, step: float, value: Any, schema: Json) -> Iterator[ValidationError]:
    """By the digits as written: in binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern_keys(validator: Any, patterns: Json, value: Any, schema: Json) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        for pattern, inner in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], inner, path=key)


def _other_keys(validator: Any, allowed: Json | bool, value: Any, schema: Json) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        if key in schema.get("properties", ()):
            continue
        if any(_matches(pattern, key) for pattern in schema.get("patternProperties", ())):
            continue
        if allowed is False:
            yield ValidationError(f"{key!r} is not a listed key")
        else:
            yield from validator.descend(value[key], allowed, path=key)


@cache
def _validator_class() -> type[Draft202012Validator]:
    """Every keyword that `jsonschema` would match with `re` is replaced."""
    keywords = {
        "pattern": _pattern,
        "patternProperties": _pattern_keys,
        "additionalProperties": _other_keys,
        "multipleOf": _multiple_of,
    }
    return validators.extend(Draft202012Validator, keywords)
