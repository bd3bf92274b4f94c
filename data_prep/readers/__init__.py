"""Tells each record's format from its content."""

from collections.abc import Callable
from typing import Any

from tooltune.data_prep.readers import agents, langchain, logs
from tooltune.data_prep.readers.bodies import is_list_of_objects, read_chat
from tooltune.data_prep.readers.glaive import read_glaive
from tooltune.data_prep.readers.pairs import is_pair, read_pair
from tooltune.data_prep.readers.queries import read_xlam
from tooltune.data_prep.readers.sharegpt import TOOLACE_ANY_MARK, is_tagged, read_hermes, read_sharegpt, read_toolace
from tooltune.data_prep.readers.spans import exports
from tooltune.data_prep.readers.toolbench import TOOLS_MARK
from tooltune.messages.faults import BadRecord, attempt, wrong_shapes_refused
from tooltune.messages.literals import unpack
from tooltune.trace import Json, Trace

# Formats in which one record is one conversation. ToolBench and Seal-Tools need more, and are read in `reading`.
READERS: dict[str, Callable[[Json, set[str]], Trace]] = {
    **dict.fromkeys(("openai", "anthropic", "bedrock", "gemini", "responses", "langchain"), read_chat),
    "sharegpt": read_sharegpt,
    "hermes": read_hermes,
    "toolace": read_toolace,
    "glaive": read_glaive,
    "xlam": read_xlam,
    "preference": read_pair,
}
# Formats in which one record is one request and its response.
LOG_READERS: dict[str, Callable[[Json, set[str]], logs.LoggedExchange]] = {
    "request_response": logs.read_log,
    "prompt_completion": logs.read_prompt_completion,
}

_KEYS = {
    "toolbench_answer": {"answer_generation"},
    "xlam": {"query", "answers", "tools"},
    "seal": {"query", "calling"},
    "seal_tool": {"api_name", "api_description"},
}


def detect(row: Any) -> str | None:
    """The name of the record's format, or None if it is of no known one."""
    if not isinstance(row, dict):
        return None
    try:
        with wrong_shapes_refused():
            return _format_of(row)
    except BadRecord:  # The reader will say what is wrong with it.
        return "sharegpt" if "conversations" in row else "openai" if "messages" in row else None


def is_record(row: Any) -> bool:
    """Whether it is a record, or an export or an agent's log that holds some."""
    if detect(row):
        return True
    holds = attempt(lambda: bool(agents.source_of(row)) or (isinstance(row, dict) and exports.is_export(row)))
    return holds is True


def _format_of(row: Json) -> str | None:
    if exports.tool_of(row):
        return "span"
    if is_pair(row):
        return "preference"
    if turns := unpack(row.get("conversations"), set(), "malformed_record"):
        if isinstance(turns, list) and "from" not in turns[0] and detect(turns[0]):
            return None  # A wrapper whose key happens to be "conversations".
        return _sharegpt_dialect(row, turns if isinstance(turns, list) else [turns])
    if "messages" not in row:
        for name, keys in _KEYS.items():
            if keys <= row.keys():
                return name
    if logs.is_log(row):
        return "prompt_completion" if "completion" in row and "messages" not in row else "request_response"
    if "messages" in row:
        return _chat_dialect(row)
    if is_list_of_objects(row.get("contents")):
        return "gemini"
    if is_list_of_objects(row.get("input")):
        return "responses"
    return "glaive" if "chat" in row else None


def _sharegpt_dialect(row: Json, turns: list[Any]) -> str:
    texts = [turn.get("value", turn.get("content")) if isinstance(turn, dict) else turn for turn in turns]
    first = str(row.get("system") or texts[0])
    if TOOLS_MARK in first:
        return "toolbench"
    if "that you can invoke" in first and TOOLACE_ANY_MARK.search(first):
        return "toolace"
    tagged = any(isinstance(text, str) and text.rstrip().endswith("</tool_call>") for text in texts)
    return "hermes" if tagged or "</tools>" in first else "sharegpt"


def _chat_dialect(row: Json) -> str:
    """One reader takes all but Hermes, so this mostly names the format in the report."""
    messages = unpack(row["messages"], set(), "malformed_record")
    if any(map(langchain.is_langchain, messages[:1])):
        return "langchain"
    if any(map(is_tagged, messages)):
        return "hermes"
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    if "toolConfig" in row or any("type" not in part for part in parts if isinstance(part, dict)):
        return "bedrock"
    return "anthropic" if any(isinstance(part, dict) and part["type"] == "tool_use" for part in parts) else "openai"
