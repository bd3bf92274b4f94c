"""Writes turns as the messages of a chat request."""

from collections.abc import Sequence

from tooltune.trace import Json, Turn, to_messages
from tooltune.utils.files import dumps


def to_api_messages(turns: Sequence[Turn]) -> list[Json]:
    """Unlike the trace file, the API has arguments as strings, and no weights."""
    messages = to_messages(turns)
    for message in messages:
        message.pop("weight", None)
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = dumps(call["function"]["arguments"])
    return messages
