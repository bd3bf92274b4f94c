"""Codex's rollout files. Their response items are what the model saw and wrote, and their events repeat those."""

from typing import Any

from tooltune.trace import Json

_LINES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_NOT_SENT = ("ghost_snapshot",)


def is_entry(row: Json) -> bool:
    return "payload" in row and (row.get("type") in _LINES or row.keys() == {"timestamp", "type", "payload"})


def matches(log: Any) -> bool:
    return isinstance(log, list) and any(line.get("type") in _LINES for line in log[:5])


def conversations(log: list[Json], repairs: set[str]) -> list[Json]:
    """One for each session, and a new one wherever the history was replaced by a summary."""
    rows: list[Json] = [{"input": []}]
    for line in log:
        kind, payload = line["type"], line["payload"]
        if kind == "session_meta":
            instructions = (payload.get("base_instructions") or {}).get("text") or payload.get("instructions")
            rows.append({"instructions": instructions, "input": []})
        elif kind == "compacted":
            history = payload.get("replacement_history") or [{"role": "user", "content": payload["message"]}]
            items = [item | {"weight": 0} if item.get("role") == "assistant" else item for item in history]
            rows.append({**rows[-1], "input": [_item(item) for item in items if item.get("type") not in _NOT_SENT]})
        elif kind == "response_item" and payload["type"] not in _NOT_SENT:
            rows[-1]["input"].append(_item(payload))
        elif kind == "event_msg" and payload.get("type") == "thread_rolled_back":
            repairs.add("undone_turns_removed")
            asked = [place for place, item in enumerate(rows[-1]["input"]) if item.get("role") == "user"]
            del rows[-1]["input"][asked[-payload["num_turns"] :][0] :]
    return [row for row in rows if row["input"]] or rows[:1]


def _item(item: Json) -> Json:
    """A custom tool takes one text, such as a patch."""
    if item.get("type") == "custom_tool_call":
        return {**item, "type": "function_call", "input": {"input": item["input"]}}
    return {**item, "type": "function_call_output"} if item.get("type") == "custom_tool_call_output" else item
