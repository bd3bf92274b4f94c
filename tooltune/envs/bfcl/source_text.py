"""Reads Java and JavaScript arguments by BFCL's rules. Text that fits no rule stays text.

The rules are looser than either language: lists are split at every comma, and nothing nests.
"""

import re
from collections.abc import Callable
from typing import Any

_WHOLE = r"(-?\d+)"
_DECIMAL = r"-?\d+(?:\.\d+)?"
_EXPONENT = r"(?:[eE][+-]?\d+)?"
# A pattern, and what turns its first group into a value.
_Rule = tuple[str, Callable[[str], Any]]
_TRUTH: _Rule = ("(true|false)\\Z", "true".__eq__)
_JAVA: dict[str, _Rule] = {
    **dict.fromkeys(("byte", "short", "integer"), (_WHOLE, int)),
    "long": (_WHOLE + "[lL]", int),
    "float": (f"({_DECIMAL}{_EXPONENT})[fF]", float),
    "double": (f"({_DECIMAL}{_EXPONENT})", float),
    "boolean": _TRUTH,
}
_JAVASCRIPT: dict[str, _Rule] = {
    "integer": (_WHOLE, int),
    "Bigint": (_WHOLE + "n", int),
    "float": (f"({_DECIMAL})", float),
    "Boolean": _TRUTH,
}
_ROWS = r"\s*\[.*?\]\s*(?:,\s*\[.*?\]\s*)*"


def _by_rule(text: str, rule: _Rule | None) -> Any:
    match = rule and re.match(rule[0] + "$", text)
    return rule[1](match[1]) if rule and match else text


def _unquoted(text: str, quotes: str) -> str | None:
    return text[1:-1] if text[:1] and text[0] in quotes and text[-1] == text[0] else None


def _untyped(text: str, quotes: str, *rules: _Rule) -> Any:
    """A value whose type the schema does not give."""
    text = text.strip()
    if (inner := _unquoted(text, quotes)) is not None:
        return inner
    for rule in (_TRUTH, *rules):
        if (value := _by_rule(text, rule)) is not text:
            return value
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text


def from_java(text: str, kind: str, item_kind: str | None = None) -> Any:
    """The value that Java source of this type stands for. `item_kind` is the type inside a collection."""

    def item(source: str) -> Any:
        return from_java(source.strip(), item_kind) if item_kind else untyped(source)

    def untyped(source: str) -> Any:
        return _untyped(source, '"', _JAVA["long"], _JAVA["float"])

    if kind == "Array" and (match := re.search(r"new\s+\w+\[\]\s*\{(.*?)\}", text)):
        return [item(source) for source in match[1].split(",") if source.strip()]
    if kind == "ArrayList" and (sources := _list_sources(text)) is not None:
        return [source.strip()[1:-1] if item_kind in ("String", "char") else item(source) for source in sources]
    if kind == "HashMap" and re.search(opening := r"new\s+HashMap<.*?>\s*\(\)", text, re.DOTALL):
        body = re.search(opening + r"\s*\{\s*\{?\s*(.*?)\s*\}?\s*\}", text, re.DOTALL)
        return {key: untyped(source) for key, source in re.findall(r'put\("(.*?)",\s*(.*?)\)', body[1] if body else "")}
    return _by_rule(text, _JAVA.get(kind))


def _list_sources(text: str) -> list[str] | None:
    opening = r"new\s+ArrayList<\w*>\("
    if match := re.search(opening + r"Arrays\.asList\((.+?)\)\)", text):
        return match[1].split(",")
    if match := re.search(opening + r"\)(?:\s*\{\{\s*(.+?)\s*\}\})?", text, re.DOTALL):
        return re.findall(r"add\((.+?)\)", match[1] or "")
    return None


def from_javascript(text: str, kind: str, item_kind: str | None = None) -> Any:
    """The value that JavaScript source of this type stands for."""
    if kind == "array":
        return _js_array(text.strip(), item_kind)
    if kind == "dict":
        return _js_object(text.strip())
    if kind == "String" and (inner := _unquoted(text, "\"'")) is not None:
        return inner
    return _by_rule(text, _JAVASCRIPT.get(kind))


def _js_array(text: str, item_kind: str | None) -> Any:
    if table := re.match(rf"\[{_ROWS}\]|new\s+Array\({_ROWS}\)", text):
        rows = [row.strip() for row in re.findall(r"\[(.*?)\]", table[0])]
        rows[0] = rows[0].removeprefix("[")
        return [[_untyped(cell, "\"'") for cell in row.split(",")] for row in rows]
    if not (match := re.match(r"\[(.*?)\]|new\s+Array\((.*?)\)", text)):
        return text
    inside = (match[1] or match[2] or "").strip()
    sources = [source.strip() for source in inside.split(",")] if inside else []
    return [from_javascript(source, item_kind) if item_kind else _untyped(source, "\"'") for source in sources]


def _js_object(text: str) -> Any:
    if not (match := re.match(r"\{(.*?)\}", text)):
        return text
    members = {}
    for key, source in re.findall(r"([^:]+):\s*(.*?)(?:,\s*(?=[^,]+:)|$)", match[1]):
        source = source.strip()
        listed = source.startswith("[") and source.endswith("]")
        members[key.strip().strip("'\"")] = _js_array(source, None) if listed else _untyped(source.strip("'\""), "\"'")
    return members
