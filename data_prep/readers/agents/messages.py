"""A plain list of chat messages. In a table of many conversations, a column says which each belongs to."""

from typing import Any

from tooltune.data_prep.readers import langchain
from tooltune.messages.keys import first_of
from tooltune.trace import Json

_CONVERSATION_KEYS = ("conversation_id", "session_id", "thread_id")
_ITEMS = ("function_call", "function_call_output", "reasoning")


def is_entry(row: Json) -> bool:
    if "role" in row:
        return not row.keys() & {"messages", "conversations"} and bool(row.keys() & {"content", "parts", "tool_calls"})
    return row.get("type") in _ITEMS or (
        bool(row.keys() & {"content", "kwargs", "data"}) and langchain.is_langchain(row)
    )


def matches(log: Any) -> bool:
    return isinstance(log, list) and is_entry(log[0])


def conversations(log: list[Json], repairs: set[str]) -> list[Json]:
    by_id: dict[Any, list[Json]] = {}
    for message in log:
        by_id.setdefault(first_of(message, *_CONVERSATION_KEYS), []).append(message)
    key = "input" if any(message.get("type") in _ITEMS for message in log) else "messages"
    return [{"id": name, key: messages} for name, messages in by_id.items()]
