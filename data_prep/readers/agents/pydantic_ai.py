"""Pydantic AI's message history, as `all_messages_json` writes it."""

from typing import Any

from tooltune.messages.faults import BadRecord
from tooltune.messages.parts import read_result
from tooltune.trace import Json

_HISTORY_KEYS = ("messages", "all_messages", "message_history")


def is_entry(row: Json) -> bool:
    return "parts" in row and row.get("kind") in ("request", "response")


def _history(log: Any) -> Any:
    return log if isinstance(log, list) else next((log[key] for key in _HISTORY_KEYS if key in log), None)


def matches(log: Any) -> bool:
    history = _history(log)
    return isinstance(history, list) and bool(history) and isinstance(history[0], dict) and is_entry(history[0])


def conversations(log: Any, repairs: set[str]) -> list[Json]:
    history = _history(log)
    messages: list[Json] = []
    for message in history:
        if message["kind"] == "request":
            messages += map(_request_part, message["parts"])
        else:
            parts = list(map(_response_part, message["parts"]))
            messages.append({"role": "assistant", "content": parts, "finish_reason": message.get("finish_reason")})
    instructions = next(filter(None, (message.get("instructions") for message in history)), None)
    beside = {key: value for key, value in log.items() if key not in _HISTORY_KEYS} if isinstance(log, dict) else {}
    return [{"instructions": instructions, **beside, "messages": messages}]


def _request_part(part: Json) -> Json:
    kind, content = part["part_kind"], part.get("content")
    if kind == "system-prompt":
        return {"role": "system", "content": content}
    if kind == "user-prompt" and isinstance(content, list) and not all(isinstance(each, str) for each in content):
        raise BadRecord("not_text", "a prompt holds an image or a file")
    if kind == "user-prompt" or (kind == "retry-prompt" and not part.get("tool_name")):
        return {"role": "user", "content": content if kind == "user-prompt" else read_result(content)}
    if kind not in ("tool-return", "retry-prompt"):
        raise BadRecord("unknown_part", f"a part of kind {kind!r:.60}")
    failed = kind == "retry-prompt" or part.get("outcome") not in (None, "success")
    named = {"tool_call_id": part.get("tool_call_id"), "name": part["tool_name"]}
    return {"role": "tool", **named, "content": read_result(content), "is_error": failed}


def _response_part(part: Json) -> Json:
    kind = part["part_kind"]
    if kind == "tool-call":
        return {
            "type": "tool_call",
            "id": part.get("tool_call_id"),
            "name": part["tool_name"],
            "args": part.get("args"),
        }
    return {"type": kind, "text": part.get("content")}
