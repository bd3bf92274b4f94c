"""The rows of a predictions file."""

import re
from typing import Any

from tooltune.trace import ANSWER, NO_TOOL_FITS, Call, Json, Reply

# How each format says that no tool fits, after any thought.
_DECLINES = re.compile(rf"(^|\n\S+\s|>)\s*(\[\s*\]|{re.escape(NO_TOOL_FITS)})\s*\Z")


def to_row(item_id: str, reply: Reply) -> Json:
    calls = None if reply.calls is None else [call.to_json() for call in reply.calls]
    return {"id": item_id, "calls": calls, "text": reply.text, "status": reply.status}


def _is_call(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str) and isinstance(value.get("arguments"), dict)


def read_calls(given: Any) -> tuple[Call, ...] | None:
    """Anything but a list of calls counts as output that did not parse."""
    if not (isinstance(given, list) and all(map(_is_call, given))):
        return None
    return tuple(Call(call["name"], call["arguments"]) for call in given if call["name"] != ANSWER)


def from_row(row: Json) -> Reply:
    """A row does not hold the words apart from the text. Verdicts ask only if there are any, so the text stands in."""
    text = row.get("text") or ""
    calls = read_calls(row.get("calls"))
    words = text if calls == () and isinstance(text, str) and not _DECLINES.search(text) else ""
    return Reply(text, calls, words, status=row.get("status") or "ok")
