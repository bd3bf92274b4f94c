"""Reads a tool's result: the values in it, and whether it tells of an error."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

_OPENS_WITH_ERROR = re.compile(
    r"""\s*(
        \{\s*["']error["']\s*:\s*(?!["']{2}|null|None|false|False|0|\[\]|\{\}|\s)  # An object that was cut short.
      | \[?(\w*(error|exception)|traceback|failed|failure|(request\ )?timed\ out)\b(?![ -](rates?|counts?|logs?)\b)
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_ERROR_KEYS = {"error", "errors", "err", "exception", "errormessage", "errormsg", "iserror"}
_SUCCESS_KEYS = {"ok", "success", "succeeded", "successful"}
# "failed" is not among them, since it is as often the state of what was looked up, such as a build.
_ERROR_STATUSES = {"error", "fail", "timeout"}
_DONE_FLAG = re.compile(r"(ed|paid|sent|done|sold|set|made)$", re.IGNORECASE)


def parsed(result: str) -> Any:
    """The value of a result in JSON or in Python's notation, or else its text."""
    try:
        return json.loads(result)
    except (ValueError, RecursionError):
        if not result.lstrip().startswith(("{", "[")):
            return result
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(result.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return result


def fields(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each text, number, boolean or null in a value, with the nearest key above it."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from fields(inner, str(name))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from fields(inner, key)
    else:
        yield key, value


def is_error(result: str, marked: bool = False) -> bool:
    """Whether the call failed. `marked` says that the tool raised, or that its log marks the result as an error.

    Many tools return an error as they would a result. Only the top of a result counts: a list of errors is data.
    """
    if marked:
        return True
    value = parsed(result)
    if isinstance(value, dict):
        return any(_tells_of_error(re.sub(r"[_\W]", "", str(key).lower()), inner) for key, inner in value.items())
    return isinstance(value, str) and bool(_OPENS_WITH_ERROR.match(value))


def _tells_of_error(key: str, value: Any) -> bool:
    if key in _ERROR_KEYS:
        is_count = key == "errors" and isinstance(value, int)
        return bool(value) and not is_count
    if key in _SUCCESS_KEYS:
        return value is False
    if key == "statuscode":
        return isinstance(value, int) and 400 <= value < 600
    return key == "status" and str(value).lower() in _ERROR_STATUSES


def not_done(result: str) -> set[str]:
    """The keys that say that something did not happen, as in `{"refunded": false}`. That is no error of the tool."""
    value = parsed(result)
    flags = value.items() if isinstance(value, dict) else ()
    return {str(key) for key, flag in flags if flag is False and _DONE_FLAG.search(str(key))}
