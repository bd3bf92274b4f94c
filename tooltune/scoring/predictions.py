"""The rows of a predictions file."""

from typing import Any

from tooltune.trace import ANSWER, Call, Json, Reply


def to_row(item_id: str, reply: Reply) -> Json:
    calls = None if reply.calls is None else [call.to_json() for call in reply.calls]
    return {"id": item_id, "calls": calls, "text": reply.text, "status": reply.status}


def _is_call(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str) and isinstance(value.get("arguments"), dict)


def from_row(row: Json) -> Reply:
    """Anything but a list of calls counts as output that did not parse."""
    given = row.get("calls")
    calls = None
    if isinstance(given, list) and all(map(_is_call, given)):
        calls = tuple(Call(call["name"], call["arguments"]) for call in given if call["name"] != ANSWER)
    return Reply(row.get("text") or "", calls, status=row.get("status") or "ok")
