"""OpenAI chat rows, which is also the shape of tooltune's own traces."""

from typing import Any, cast

from tooltune.data_prep.ledger import BadRecord
from tooltune.data_prep.readers.common import read_calls, read_list, read_role, read_text, read_tools
from tooltune.trace import Json, Role, Trace, Turn


def read_openai(row: Json, repairs: set[str]) -> Trace:
    tools = read_tools(row.get("tools") or row.get("functions"), repairs)
    return Trace("", tools, read_messages(row["messages"], repairs))


def read_messages(value: Any, repairs: set[str]) -> tuple[Turn, ...]:
    messages = _results_in_call_order(read_list(value, repairs, "malformed_record"), repairs)
    return tuple(read_message(message, repairs) for message in messages)


def read_message(message: Json, repairs: set[str]) -> Turn:
    role, content = read_role(message.get("role")), read_text(message.get("content"))
    weight = message.get("weight")
    if weight not in (None, 0, 1, "0", "1"):
        raise BadRecord("malformed_record", f"weight is {weight!r:.20}, not 0 or 1")
    weight = 1 if weight is None else int(weight)
    if role == "call":
        return Turn("assistant", calls=read_calls(content, repairs), weight=weight)
    if role != "assistant":
        return Turn(cast(Role, role), content)
    calls = read_calls(message.get("tool_calls") or message.get("function_call"), repairs)
    thought = next((message[key] for key in ("reasoning_content", "reasoning", "thinking") if message.get(key)), "")
    return Turn("assistant", content or read_text(message.get("refusal")), calls, read_text(thought), weight)


def _results_in_call_order(messages: list[Json], repairs: set[str]) -> list[Json]:
    """A trace pairs results with calls by order alone."""
    for index, message in enumerate(messages):
        ids = [call.get("id") for call in read_list(message.get("tool_calls"), repairs, "invalid_call")]
        end = index + 1
        while len(ids) > 1 and end < len(messages) and messages[end].get("tool_call_id") in set(ids) - {None}:
            end += 1
        results = sorted(messages[index + 1 : end], key=lambda result: ids.index(result["tool_call_id"]))
        if len(set(ids)) == len(ids) and [result["tool_call_id"] for result in results] != ids[: len(results)]:
            raise BadRecord("missing_result", "one of several parallel calls has no result, or has two")
        messages[index + 1 : end] = results
    return messages
