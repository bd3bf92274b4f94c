"""Reads the items of OpenAI's Responses API."""

from typing import Any

from tooltune.messages.chat import Message, read_message
from tooltune.messages.faults import BadRecord
from tooltune.messages.literals import read_list
from tooltune.messages.parts import read_content
from tooltune.trace import Json

_ROLE_OF_ITEM = {"reasoning": "assistant", "function_call": "assistant", "function_call_output": "tool"}


def read_items(value: Any, repairs: set[str]) -> list[Message]:
    """Takes `input` or `output`. A string is what the user said."""
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    return [_item(item, repairs) for item in read_list(value, repairs, "malformed_record")]


def _item(item: Json, repairs: set[str]) -> Message:
    kind = item.get("type") or "message"
    if kind == "message" or (kind not in _ROLE_OF_ITEM and "role" in item):
        message = read_message(item, repairs)
    elif kind in _ROLE_OF_ITEM:
        message = Message(_ROLE_OF_ITEM[kind], read_content(item, repairs))
    else:
        raise BadRecord("unknown_part", f"an item of type {kind!r:.60}")
    message.piece = True
    return message
