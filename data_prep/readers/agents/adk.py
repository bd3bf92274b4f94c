"""Google ADK's sessions, and their events by themselves, with keys in either case."""

from typing import Any

from tooltune.messages.keys import first_of
from tooltune.trace import Json


def is_entry(row: Json) -> bool:
    return "author" in row and ("invocation_id" in row or "invocationId" in row)


def matches(log: Any) -> bool:
    events = log if isinstance(log, list) else log.get("events")
    return isinstance(events, list) and bool(events) and isinstance(events[0], dict) and is_entry(events[0])


def conversations(log: Any, repairs: set[str]) -> list[Json]:
    """Events without content change only the state, and partial ones stand again as a whole."""
    messages = []
    for event in log if isinstance(log, list) else log["events"]:
        content = event.get("content") or {}
        if content.get("parts") and not event.get("partial"):
            has_results = any(first_of(part, "function_response", "functionResponse") for part in content["parts"])
            role = "user" if event["author"] == "user" or has_results else content.get("role") or "model"
            reason = first_of(event, "finish_reason", "finishReason", "error_code", "errorCode")
            messages.append({"role": role, "parts": content["parts"], "finish_reason": reason})
    return [{"messages": messages}]
