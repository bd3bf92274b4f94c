"""Tells each record's format from its content."""

from collections.abc import Callable
from typing import Any

from tooltune.data_prep.readers.glaive import read_glaive
from tooltune.data_prep.readers.openai import read_openai
from tooltune.data_prep.readers.queries import read_xlam
from tooltune.data_prep.readers.sharegpt import TOOLACE_MARK, read_hermes, read_sharegpt, read_toolace
from tooltune.data_prep.readers.toolbench import TOOLS_MARK
from tooltune.trace import Json, Trace

# Formats in which one record is one conversation. ToolBench and Seal-Tools need more, and are read in `reading`.
READERS: dict[str, Callable[[Json, set[str]], Trace]] = {
    "openai": read_openai,
    "sharegpt": read_sharegpt,
    "hermes": read_hermes,
    "toolace": read_toolace,
    "glaive": read_glaive,
    "xlam": read_xlam,
}

_KEYS = {
    "toolbench_answer": {"answer_generation"},
    "openai": {"messages"},
    "xlam": {"query", "answers", "tools"},
    "seal": {"query", "calling"},
    "seal_tool": {"api_name", "api_description"},
    "glaive": {"chat"},
}


def detect(row: Any) -> str | None:
    if not isinstance(row, dict):
        return None
    if turns := row.get("conversations"):
        if isinstance(turns, list) and isinstance(turns[0], dict) and detect(turns[0]):
            return None  # A wrapper whose key happens to be "conversations".
        return _dialect(row, turns)
    return next((name for name, keys in _KEYS.items() if keys <= row.keys()), None)


def _dialect(row: Json, turns: Any) -> str:
    listed = turns if isinstance(turns, list) else [turns]
    texts = [turn.get("value", turn.get("content")) if isinstance(turn, dict) else turn for turn in listed]
    first = str(row.get("system") or texts[0])
    if TOOLS_MARK in first:
        return "toolbench"
    if TOOLACE_MARK in first:
        return "toolace"
    tagged = any(isinstance(text, str) and text.rstrip().endswith("</tool_call>") for text in texts)
    return "hermes" if tagged or "</tools>" in first else "sharegpt"


def is_record(row: Any) -> bool:
    return detect(row) is not None
