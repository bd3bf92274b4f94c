"""The UI messages of Vercel's AI SDK, in which one assistant message holds a whole run, with its results."""

from collections.abc import Iterator
from typing import Any

from tooltune.messages.parts import read_result
from tooltune.trace import Json

_OF_THE_MODEL = ("tool-call", "tool-result")
# The model neither wrote nor saw these.
_FOR_THE_PAGE = ("data-", "source")


def is_entry(row: Json) -> bool:
    return False  # They are gathered as any list of messages is.


def _is_run(kind: str) -> bool:
    return kind == "dynamic-tool" or (kind.startswith("tool-") and kind not in _OF_THE_MODEL)


def matches(log: Any) -> bool:
    messages = log if isinstance(log, list) else log.get("messages")
    if not isinstance(messages, list):
        return False
    lists = (message["parts"] for message in messages if isinstance(message, dict) and "parts" in message)
    parts = (part for parts in lists if isinstance(parts, list) for part in parts if isinstance(part, dict))
    return any(part.get("type") == "step-start" or _is_run(str(part.get("type"))) or "state" in part for part in parts)


def conversations(log: Any, repairs: set[str]) -> list[Json]:
    row = {"messages": log} if isinstance(log, list) else log
    return [{**row, "messages": [step for message in row["messages"] for step in _steps(message)]}]


def _steps(message: Json) -> Iterator[Json]:
    if not message.get("parts"):
        yield message
        return
    has_starts = any(part["type"] == "step-start" for part in message["parts"])
    said: list[Json] = []
    results: list[Json] = []
    for part in [*message["parts"], {"type": "step-start"}]:
        kind = part["type"]
        # Without the marks, nothing says that two calls were made together.
        if said and (kind == "step-start" or (results and not has_starts)):
            yield from ({"role": message["role"], "content": said}, *results)
            said, results = [], []
        if _is_run(kind):
            run: Any = part.get("toolInvocation") or part
            name = run.get("toolName") or kind.removeprefix("tool-")
            arguments = run.get("input", run.get("args", run.get("rawInput")))
            said.append({"type": "tool_call", "id": run["toolCallId"], "name": name, "args": arguments})
            if outcome := next((key for key in ("output", "result", "errorText") if key in run), None):
                result = {"content": read_result(run[outcome]), "is_error": outcome == "errorText"}
                results.append({"role": "tool", "tool_call_id": run["toolCallId"], **result})
        elif kind in ("text", "reasoning"):
            said.append({"type": kind, "text": part.get("text", part.get("reasoning"))})
        elif kind != "step-start" and not kind.startswith(_FOR_THE_PAGE):
            said.append(part)
