"""Reads JSON and near-JSON values. Nothing here runs its input."""

import ast
import json
import math
import re
import warnings
from typing import Any

from tooltune.messages.faults import MAX_DEPTH, BadRecord, too_deep

MAX_RECORD_CHARS = 32 * 2**20
# Noncharacters, which mark where half of a surrogate pair stood in text that had to be UTF-8.
HALF_PAIR = "\ufdef\ufdd7"
# The lenient parsers are slow and build large trees, so they get less.
_MAX_JSON5_CHARS = 20_000
_MAX_PYTHON_CHARS = 2**20
_FOREIGN_ESCAPE = re.compile(r"""\\[^"'/bfnrtu\n]""")


def too_large() -> BadRecord:
    return BadRecord("too_large", f"over the limit of {MAX_RECORD_CHARS:,} characters")


def check_value(value: Any) -> Any:
    """Refuses what JSON cannot hold, and nesting past the limit."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is str:
                continue
            if kind is dict:
                below += item.values()
            elif kind is list:
                below += item
            elif not (kind is int or kind is bool or item is None or (kind is float and math.isfinite(item))):
                raise BadRecord("invalid_json", f"{item!r:.60} is not a JSON value")
        if not (level := below):
            return value
    raise too_deep()


def repeated_key() -> BadRecord:
    return BadRecord("repeated_key", "one key has two values")


def unique_keys(pairs: Any) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs) and any(value[key] != item for key, item in pairs):
        raise repeated_key()
    return value


DECODER = json.JSONDecoder(strict=False, object_pairs_hook=unique_keys)


def python_literal(text: str | ast.expr) -> Any:
    """The value of a Python literal that JSON could also hold. Tuples become lists."""
    if isinstance(text, str) and len(text) > _MAX_PYTHON_CHARS:
        raise BadRecord("too_large", f"a Python literal over the limit of {_MAX_PYTHON_CHARS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip() if isinstance(text, str) else text)
        return check_value(json.loads(json.dumps(value, ensure_ascii=False)))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(str(error)) from error


def loose(text: str, repairs: set[str], reason: str) -> Any:
    """JSON, or else JSON with comments, or else a Python literal. A cut-off value is never completed."""
    try:
        try:
            return check_value(DECODER.decode(text))
        except ValueError:
            value = _almost_json(text)
    except RecursionError as error:
        raise too_deep() from error
    except ValueError as error:
        raise BadRecord(reason, f"cannot read {text!r:.120}") from error
    repairs.add("comments_or_python_literals")
    return value


def _almost_json(text: str) -> Any:
    import json5

    # JSON5 would silently drop the backslash of an escape that it does not know, as in a regex.
    if len(text) <= _MAX_JSON5_CHARS and not _FOREIGN_ESCAPE.search(text.replace("\\\\", "")):
        try:
            return check_value(json5.loads(text, object_pairs_hook=unique_keys))
        except ValueError:
            pass
    return python_literal(text)


def unpack(value: Any, repairs: set[str], reason: str) -> Any:
    """Many sources store a list or an object as a string."""
    if not isinstance(value, str):
        return value
    return loose(value, repairs, reason) if value.strip() else None


def read_list(value: Any, repairs: set[str], reason: str) -> list[dict[str, Any]]:
    """A list of objects. One object stands for a list of one, and either may be stored as a string."""
    value = unpack(value, repairs, reason)
    if value is None:
        return []
    items = [unpack(item, repairs, reason) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord(reason, "expected a list of objects")
    return items
