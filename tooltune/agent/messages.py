"""Between LangChain's messages and tools, and tooltune's."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages, convert_to_openai_messages
from langchain_core.utils.function_calling import convert_to_openai_tool

from tooltune.data_prep.readers.common import read_tools
from tooltune.data_prep.readers.openai import read_messages
from tooltune.files import dumps
from tooltune.trace import Tool, Turn, to_messages


def to_tools(tools: Sequence[Any]) -> tuple[Tool, ...]:
    return read_tools([convert_to_openai_tool(tool) for tool in tools], set())


def to_turns(messages: Sequence[BaseMessage]) -> tuple[Turn, ...]:
    """Steps that went wrong, and the agent's own words, are kept as history and are not targets."""
    failed = {
        getattr(message, "tool_call_id", None) for message in messages if getattr(message, "status", "") == "error"
    }
    rows = []
    for message in messages:
        row = convert_to_openai_messages(message)
        if isinstance(message, AIMessage):
            facts = message.response_metadata
            row["reasoning_content"] = message.additional_kwargs.get("reasoning_content")
            row["content"] = "" if facts.get("no_tool_fits") else row.get("content")
            broken: list[Any] = [
                {"id": call["id"], "name": call["name"] or "", "arguments": {}} for call in message.invalid_tool_calls
            ]
            row["tool_calls"] = row.get("tool_calls", []) + broken
            unsound = facts.get("finish_reason") in ("length", "step_limit", "malformed")
            row["weight"] = int(not unsound and not any(call["id"] in failed for call in row["tool_calls"]))
        rows.append(row)
    return read_messages(rows, set())


def from_turns(turns: Sequence[Turn]) -> list[BaseMessage]:
    rows = to_messages(turns)
    for row in rows:
        row.pop("weight", None)
        for call in row.get("tool_calls", ()):
            call["function"]["arguments"] = dumps(call["function"]["arguments"])
    return convert_to_messages(rows)
