"""The rows of a predictions file."""

import re
from dataclasses import replace
from typing import Any

from tooltune.formats import make_format
from tooltune.formats.base import Format
from tooltune.trace import ANSWER, Call, Json, Reply

_QUOTED_ARGUMENTS = re.compile(r'"arguments"\s*:\s*"')


def to_row(item_id: str, reply: Reply) -> Json:
    calls = None if reply.calls is None else [call.to_json() for call in reply.calls]
    row = {"id": item_id, "calls": calls, "text": reply.text, "status": reply.status, "content": reply.content}
    quoted = any(call.quoted for call in reply.calls or ())
    optional = {"thought": reply.thought, "too_long": reply.too_long, "quoted": quoted}
    return row | {key: value for key, value in optional.items() if value}


def _is_call(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str) and isinstance(value.get("arguments"), dict)


def read_calls(given: Any, quoted: bool = False) -> tuple[Call, ...] | None:
    """Anything but a list of calls counts as output that did not parse."""
    if not (isinstance(given, list) and all(map(_is_call, given))):
        return None
    return tuple(Call(call["name"], call["arguments"], quoted) for call in given if call["name"] != ANSWER)


def has_quoted_arguments(text: str) -> bool:
    """Whether a call in this text has its arguments as a string, which the first releases did not read."""
    return bool(_QUOTED_ARGUMENTS.search(text))


def older_rows_format(target: str | None, trigger: str) -> Format:
    """What reads rows that have no `content`. The models' own formats leave words as they are, as hermes does."""
    return make_format(target if target in ("json", "hybrid") else "hermes", trigger)


def from_row(row: Json, fmt: Format | None = None) -> Reply:
    """The first releases stored no words apart from the text. For their rows, `fmt` parses the text again."""
    text = row["text"] if isinstance(row.get("text"), str) else ""
    calls = read_calls(row.get("calls"), bool(row.get("quoted")))
    reply = Reply(text, calls, status=row.get("status") or "ok", too_long=bool(row.get("too_long")))
    if isinstance(row.get("content"), str):
        return replace(reply, content=row["content"], thought=row.get("thought", ""))
    parsed = fmt.parse(text) if fmt and reply.status != "failed" else None
    if parsed and (parsed.calls == calls or (calls is None and has_quoted_arguments(text))):
        return replace(parsed, text=text, status=reply.status)
    return replace(reply, content=text if calls == () else "")
