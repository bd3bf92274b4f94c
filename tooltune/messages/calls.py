"""Reads one call, in any vendor's spelling."""

from dataclasses import dataclass
from typing import Any

from tooltune.messages.faults import BadRecord
from tooltune.messages.keys import first_of, refuse_unknown
from tooltune.messages.literals import read_list, unpack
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
    return [read_call(entry, repairs) for entry in read_list(value, repairs, "unreadable_arguments")]
