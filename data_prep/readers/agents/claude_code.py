"""Claude Code's session files. Each line names the one before it, so a rewound session is a tree."""

from dataclasses import dataclass, field
from typing import Any

from tooltune.trace import Json

_MARKS = {"sessionId", "parentUuid", "leafUuid", "snapshot", "parent_tool_use_id"}


@dataclass(eq=False)
class _Turn:
    """A message with the results that answer it. The log gives each block of either a line of its own."""

    parent: "_Turn | None"
    message: Json
    results: list[Json] = field(default_factory=list)


def is_entry(row: Json) -> bool:
    has_marks = not _MARKS.isdisjoint(row) or {"session_id", "uuid"} <= row.keys()
    return has_marks and isinstance(row.get("type"), str) and not row["type"].isupper() and "input" not in row


def matches(log: Any) -> bool:
    return isinstance(log, list) and is_entry(log[0])


def conversations(log: list[Json], repairs: set[str]) -> list[Json]:
    """One for each branch and subagent. A step that branches share is trained in the first."""
    turns = _turns(log)
    parents = {turn.parent for turn in turns}
    seen: set[_Turn] = set()
    rows = []
    for leaf in (turn for turn in turns if turn not in parents):
        path = [leaf]
        while path[-1].parent:
            path.append(path[-1].parent)
        messages = []
        for turn in reversed(path):
            messages.append({**turn.message, "weight": 0} if turn in seen else turn.message)
            messages += [{"role": "user", "content": turn.results}] if turn.results else []
        seen.update(path)
        rows.append({"messages": messages})
    return rows


def _turns(log: list[Json]) -> list[_Turn]:
    turns: list[_Turn] = []
    # By a line's uuid, a reply's id, a call's id, and for lines that name no parent, by their thread.
    known: dict[Any, _Turn | None] = {}
    for line in log:
        if line.get("uuid") and line["uuid"] in known:  # A resumed session repeats its lines.
            continue
        thread = (line.get("sessionId") or line.get("session_id"), line.get("parent_tool_use_id"))
        turn = known.get(line["parentUuid"] or "") if "parentUuid" in line else known.get(thread)
        message = line.get("message") if isinstance(line.get("message"), dict) else None
        if message and message.get("model") != "<synthetic>" and not line.get("isApiErrorMessage"):
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            for result in (block for block in blocks if block["type"] == "tool_result"):
                if turn := known.get(("call", result["tool_use_id"]), turn):
                    turn.results.append(result)
            if blocks := [block for block in blocks if block["type"] != "tool_result"]:
                same = known.get(("reply", message["id"])) if message.get("id") else None
                turn = same or _Turn(turn, {"role": message["role"], "content": []})
                turns += [] if same else [turn]
                turn.message["content"] += blocks
                turn.message["stop_reason"] = message.get("stop_reason")
                known |= {("call", block["id"]): turn for block in blocks if block["type"] == "tool_use"}
                known["reply", message.get("id")] = turn
        if line.get("uuid"):
            known[line["uuid"]] = known[thread] = turn
    return turns
