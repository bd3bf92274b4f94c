"""Inspect's evaluation logs, as JSON. Each sample is a conversation."""

from typing import Any

from tooltune.data_prep.readers.settings import tool_choice
from tooltune.messages.faults import BadRecord
from tooltune.trace import Json

_ATTACHED = "attachment://"
_FAILED = ("I", "N", 0, False)


def is_entry(row: Json) -> bool:
    return False


def matches(log: Any) -> bool:
    return isinstance(log, dict) and ({"eval", "status"} <= log.keys() or {"epoch", "target", "messages"} <= log.keys())


def conversations(log: Json, repairs: set[str]) -> list[Json]:
    if "eval" in log and not log.get("samples"):
        raise BadRecord("no_content", f"the log has no samples, and its status is {log['status']}")
    return [_row(_attached(each, each.get("attachments") or {}), repairs) for each in log.get("samples", [log])]


def _attached(value: Any, attachments: Json) -> Any:
    """Long texts are stored once, and named where they stand."""
    if isinstance(value, dict):
        return {key: _attached(item, attachments) for key, item in value.items()}
    if isinstance(value, list):
        return [_attached(item, attachments) for item in value]
    is_named = isinstance(value, str) and value.startswith(_ATTACHED)
    return attachments.get(value.removeprefix(_ATTACHED), value) if is_named else value


def _row(sample: Json, repairs: set[str]) -> Json:
    events = sample.get("events") or (sample.get("transcript") or {}).get("events") or ()
    asked = [event for event in events if event.get("event") == "model"]
    replies = {
        choice["message"].get("id"): (event, choice)
        for event in asked
        for choice in (event.get("output") or {}).get("choices") or ()
        if choice["message"].get("id")
    }
    # A grader or a subagent has events too, with tools of its own.
    own = [replies[message["id"]][0] for message in sample["messages"] if message.get("id") in replies] or asked
    tools = {tool["name"]: tool for event in own for tool in event.get("tools") or ()}
    messages = [_message(each, *replies.get(each.get("id"), ({}, {})), repairs) for each in sample["messages"]]
    scores = [score.get("value") for score in (sample.get("scores") or {}).values()]
    row = {"id": f"{sample.get('id')}/{sample['epoch']}", "tools": list(tools.values()), "messages": messages}
    return row | ({"passed": False} if scores and all(score in _FAILED for score in scores) else {})


def _message(message: Json, event: Json, choice: Json, repairs: set[str]) -> Json:
    content = message.get("content")
    chat = {"role": message["role"], "content": list(map(_part, content)) if isinstance(content, list) else content}
    if message["role"] == "tool":
        chat |= {"tool_call_id": message.get("tool_call_id"), "name": message.get("function")}
        if error := message.get("error"):
            chat |= {"content": f"Error: {error['message']}", "is_error": True}
    elif message["role"] == "assistant":
        calls = message.get("tool_calls") or []
        chat["tool_calls"] = [{"id": c.get("id"), "name": c["function"], "args": c.get("arguments")} for c in calls]
        chat["finish_reason"] = choice.get("stop_reason")
        was_forced = event.get("tools") and tool_choice(event)
        if message.get("source") == "input" or was_forced or any(call.get("parse_error") for call in calls):
            repairs.add("step_not_trained")
            chat["weight"] = 0
    return chat


def _part(part: Json) -> Json:
    if part.get("type") == "reasoning":
        return {"type": "reasoning", "text": part.get("summary") if part.get("redacted") else part.get("reasoning")}
    if part.get("type") == "tool_use":
        raise BadRecord("unknown_part", "a call of a tool that the vendor runs")
    return {"type": "text", "text": part["text"]} if part.get("type") == "text" else part
