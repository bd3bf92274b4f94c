"""Agents' own logs. Each source is a module that rewrites its log as chat rows, which the chat reader then checks.

A module has `matches(log)` and `conversations(log, repairs)`. A log is one record, or a list of entries: the lines
of a file, or the items of an array, for which the module's `is_entry` holds.
"""

from typing import Any, Protocol

from tooltune.data_prep.readers.agents import adk, atif, claude_code, codex, inspect_ai, messages, pydantic_ai, vercel
from tooltune.trace import Json


class AgentLog(Protocol):
    def is_entry(self, row: Json) -> bool: ...

    def matches(self, log: Any) -> bool: ...

    def conversations(self, log: Any, repairs: set[str]) -> list[Json]: ...


SOURCES: dict[str, AgentLog] = {
    "atif": atif,
    "inspect": inspect_ai,
    "google_adk": adk,
    "pydantic_ai": pydantic_ai,
    "claude_code": claude_code,
    "codex": codex,
    "vercel_ui": vercel,
    "message_list": messages,
}


def source_of(log: Any) -> str | None:
    if not isinstance(log, dict) and not (isinstance(log, list) and log and isinstance(log[0], dict)):
        return None
    return next((name for name, source in SOURCES.items() if source.matches(log)), None)


def source_of_entry(row: Any) -> str | None:
    if not isinstance(row, dict):
        return None
    return next((name for name, source in SOURCES.items() if source.is_entry(row)), None)
