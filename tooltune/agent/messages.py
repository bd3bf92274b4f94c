"""Between LangChain's messages and tools, and tooltune's."""

from collections.abc import Callable, Sequence

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages, convert_to_openai_messages
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from tooltune.messages import chat_turns, request_tools, to_api_messages
from tooltune.trace import Json, Tool, Turn

# What LangChain takes as a tool: a schema, a pydantic class, a function, or a tool of its own.
ToolSpec = Json | type | Callable[..., object] | BaseTool


def to_tools(tools: Sequence[ToolSpec]) -> tuple[Tool, ...]:
    return request_tools([convert_to_openai_tool(tool) for tool in tools])


def to_turns(messages: Sequence[BaseMessage]) -> tuple[Turn, ...]:
    """Steps that went wrong, and the agent's own words, are kept as history and are not targets."""
    results = [message for message in messages if isinstance(message, ToolMessage)]
    failed_calls = {result.tool_call_id for result in results if result.status == "error"}
    rows = [
        _reply_row(message, failed_calls) if isinstance(message, AIMessage) else convert_to_openai_messages(message)
        for message in messages
    ]
    return chat_turns(rows)


def _reply_row(message: AIMessage, failed_calls: set[str]) -> Json:
    row = convert_to_openai_messages(message)
    row["reasoning_content"] = message.additional_kwargs.get("reasoning_content")
    if message.response_metadata.get("no_tool_fits"):
        row["content"] = ""
    unreadable: list[Json] = [
        {"id": call["id"], "name": call["name"] or "", "arguments": {}} for call in message.invalid_tool_calls
    ]
    row["tool_calls"] = row.get("tool_calls", []) + unreadable
    is_unsound = message.response_metadata.get("finish_reason") in ("length", "step_limit", "malformed")
    went_wrong = is_unsound or any(call["id"] in failed_calls for call in row["tool_calls"])
    row["weight"] = 0 if went_wrong else 1
    return row


def from_turns(turns: Sequence[Turn]) -> list[BaseMessage]:
    return convert_to_messages(to_api_messages(turns))
