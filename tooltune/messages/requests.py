"""Reads a live request. Unlike a log, it is not tidied: the model is shown the history that the client sent."""

from typing import Any

from tooltune.messages.chat import READ_KEYS, read_message
from tooltune.messages.faults import BadRecord, wrong_shapes_refused
from tooltune.messages.keys import holds_call
from tooltune.messages.literals import read_list
from tooltune.messages.responses import read_items
from tooltune.messages.tools import HOSTED_TOOL_REMOVED, read_tools
from tooltune.messages.turns import to_turns
from tooltune.trace import Json, Tool, Turn


def request_tools(tools: Any) -> tuple[Tool, ...]:
    """The `tools` of a chat or Responses request, or of an MCP listing. Raises `BadRecord`."""
    repairs: set[str] = set()
    try:
        with wrong_shapes_refused():
            found = read_tools(tools, repairs)
    except BadRecord as bad:
        raise BadRecord("invalid_tools", bad.dropped.detail) from bad
    if HOSTED_TOOL_REMOVED in repairs:
        raise BadRecord("invalid_tools", "only tools of type function can be offered")
    return found


def chat_turns(messages: Any) -> tuple[Turn, ...]:
    """The `messages` of a chat request. Raises `BadRecord`."""
    with wrong_shapes_refused():
        listed = read_list(messages, set(), "malformed_record")
        read = [read_message(_without_notes(message), set()) for message in listed]
        return to_turns(read, set(), is_log=False)


def responses_turns(items: Any, instructions: str | None = None) -> tuple[Turn, ...]:
    """The `input` and `instructions` of a Responses request. Raises `BadRecord`."""
    system = (Turn("system", instructions),) if instructions else ()
    with wrong_shapes_refused():
        return system + to_turns(read_items(items, set()), set(), is_log=False)


def _without_notes(message: Json) -> Json:
    """Clients keep notes of their own on a message, which an API ignores. A call must not be lost that way."""
    return {key: value for key, value in message.items() if key in READ_KEYS or holds_call(value)}
