"""Reads one call, in any vendor's spelling."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from tooltune.messages.faults import BadRecord
from tooltune.messages.keys import first_of, refuse_unknown
from tooltune.messages.literals import python_literal, read_list, unpack
from tooltune.trace import Call, Json

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_IDS = ("call_id", "toolCallId", "id", "toolUseId")
_IGNORED = (
    *("type", "index", "status", "description", "caller", "cache_control", "extras", "extra_content", "metadata"),
    *("provider_specific_fields", "parsed_arguments", "partial_json", "thought_signature"),
    *("providerOptions", "providerMetadata", "toolCallType"),
)
_KNOWN = frozenset({"name", "toolName", *_ARGUMENTS, *_IDS, *_IGNORED})
_KNOWN_OUTSIDE = frozenset({"function", *_KNOWN})
_PYTHON_CALL = re.compile(r"\s*[\w.]+\(")


@dataclass(frozen=True, slots=True)
class LoggedCall:
    """A call, with the id by which its result names it."""

    call: Call
    id: str | None = None


def read_call(value: Json, repairs: set[str]) -> LoggedCall:
    """The name and arguments may stand under `function`, and the arguments may be a string."""
    spec = value
    if value.get("function") is not None:
        refuse_unknown(value, _KNOWN_OUTSIDE, "a call")
        spec = unpack(value["function"], repairs, "invalid_call")
    name = first_of(spec, "name", "toolName")
    if not isinstance(name, str):
        raise BadRecord("invalid_call", "a call has no name")
    given = [spec[key] for key in _ARGUMENTS if spec.get(key) is not None]
    stray = sorted(key for key in spec.keys() - _KNOWN if spec[key] is not None)
    if stray and not given:
        raise BadRecord("invalid_call", f"a call has no arguments, but has {stray[0]!r}")
    if any(other and other != given[0] for other in given[1:]):
        raise BadRecord("invalid_call", "a call has two sets of arguments")
    refuse_unknown(spec, _KNOWN, "a call")
    call = Call(name, _arguments(given[0], repairs) if given else {})
    return LoggedCall(call, first_of(value, *_IDS))


def _arguments(value: Any, repairs: set[str]) -> Json:
    for _ in range(2):  # Some templates encode the arguments twice.
        value = unpack(value, repairs, "unreadable_arguments")
    if value is not None and not isinstance(value, dict):
        raise BadRecord("unreadable_arguments", f"{value!r:.80} is not an object")
    return value or {}


def read_calls(value: Any, repairs: set[str]) -> list[LoggedCall]:
    if isinstance(value, str) and _PYTHON_CALL.match(value):
        return _python_calls(value)
    return [read_call(entry, repairs) for entry in read_list(value, repairs, "unreadable_arguments")]


def _python_calls(text: str) -> list[LoggedCall]:
    """OLMo writes one `name(key=value)` on each line. They are parsed, and never run."""
    calls = []
    try:
        for line in ast.parse(re.sub(r"(?m)^[ \t]+(?=[\w.]+\()", "", text.strip())).body:
            call = line.value if isinstance(line, ast.Expr) else None
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError("not a call with named arguments")
            arguments = {str(each.arg): python_literal(_JsonWords().visit(each.value)) for each in call.keywords}
            calls.append(LoggedCall(Call(ast.unparse(call.func), arguments)))
    except (SyntaxError, ValueError, MemoryError) as error:
        raise BadRecord("unreadable_arguments", f"cannot read {text!r:.120}") from error
    return calls


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        words = {"true": True, "false": False, "null": None}
        return ast.Constant(words[node.id]) if node.id in words else node
