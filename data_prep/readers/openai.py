"""To be removed once the server and the agent read through `tooltune.messages`."""

from typing import Any

from tooltune.messages import chat_turns, request_tools
from tooltune.trace import Json, Trace, Turn


def read_openai(row: Json, repairs: set[str]) -> Trace:
    return Trace("", request_tools(row.get("tools")), chat_turns(row["messages"]))


def read_messages(value: Any, repairs: set[str]) -> tuple[Turn, ...]:
    return chat_turns(value)
