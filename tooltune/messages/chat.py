"""Reads one chat message: its role, its mask, and what it holds."""

import re
from dataclasses import dataclass, field
from typing import Any

from tooltune.messages.calls import read_calls
from tooltune.messages.faults import BadRecord
from tooltune.messages.keys import first_of, refuse_unknown
from tooltune.messages.parts import Content, LoggedResult, read_content, read_result, read_text
from tooltune.trace import Json

_ROLES = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt model bot ai",
    "tool": "tool function observation ipython function_response tool_response environment",
    "call": "function_call tool_call",
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases.split()}

_CALL_KEYS = ("tool_calls", "function_call", "function_calls")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
# Under each of these, 0 or false means that the turn is not trained on.
_MASK_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training")
READ_KEYS = frozenset(
    {
        *("role", "content", "parts", "refusal", "name", "tool_name", "tool_call_id", "status", "is_error"),
        *_CALL_KEYS,
        *_THOUGHT_KEYS,
        *_MASK_KEYS,
    }
)
_IGNORED = {
    *("id", "type", "index", "model", "usage", "metadata", "timestamp", "created_at", "phase", "container"),
    *("annotations", "logprobs", "parsed", "cache_control", "provider_specific_fields", "context_management"),
    *("finish_reason", "stop_reason", "stop_sequence", "stop_details", "diagnostics"),
    *("providerOptions", "session_id", "conversation_id", "thread_id"),
    # Signed copies of the thought.
    *("reasoning_details", "thinking_blocks"),
}
_KNOWN = READ_KEYS | _IGNORED
_RESULT_PARTS = ("tool_result", "tool_call_response", "tool-result")
_STOPS_TO_CALL = re.compile(r"tool[-_]?(calls?|use)|function_call", re.IGNORECASE)
_UNFINISHED = re.compile(
    r"(model_)?length|max_(output_)?tokens|incomplete|failed|error|content[-_]filter\w*|safety|malformed\w*",
    re.IGNORECASE,
)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>(?=\s*(?:<tool_call>|$))", re.DOTALL)
_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


@dataclass(slots=True)
class Message:
    """A `piece` is what formats write that give the words and each call of one turn a message of their own."""

    role: str
    content: Content
    weight: int = 1
    piece: bool = False
    # Its finish reason says that the model called a tool.
    stops_to_call: bool = field(default=False, compare=False)


def read_role(role: Any) -> str:
    """One of system, user, assistant and tool, or `call` for a message that is nothing but calls."""
    known = _ROLE_OF.get(str(role).strip().lower())
    if known is None:
        raise BadRecord("unknown_role", f"{role!r:.40}")
    return known


def read_message(message: Json, repairs: set[str]) -> Message:
    """Raises `BadRecord` for a role, a key or a part that cannot be read."""
    role = read_role(message.get("role"))
    refuse_unknown(message, _KNOWN, "a message")
    if message.get("content") and message.get("parts"):
        raise BadRecord("malformed_record", "a message has both content and parts")
    body = message.get("parts") or message.get("content")
    if role == "call":
        content = _calls(body, repairs)
    elif role == "tool":
        content = _results(message, body, repairs)
    else:
        content = read_content(body, repairs)
    _add_calls(message, content, repairs)
    if role not in ("assistant", "call"):
        if content.calls:
            raise BadRecord("invalid_call", f"a call stands in a {role} message")
        return Message(role, content)
    if thought := next((message[key] for key in _THOUGHT_KEYS if message.get(key)), None):
        content.thoughts = [read_result(thought)]
    if message.get("refusal") and not any(content.words):
        content.words = [read_text(message["refusal"])]
    reason = first_of(message, "finish_reason", "stop_reason")
    weight = _weight(message)
    if weight and is_unfinished(reason):
        repairs.add("cut_off_reply_not_trained")
        weight = 0
    return Message("assistant", content, weight, role == "call", stops_to_call(reason))


def is_unfinished(finish_reason: Any) -> bool:
    return finish_reason is not None and bool(_UNFINISHED.fullmatch(str(finish_reason)))


def stops_to_call(finish_reason: Any) -> bool:
    return finish_reason is not None and bool(_STOPS_TO_CALL.fullmatch(str(finish_reason)))


def _calls(body: Any, repairs: set[str]) -> Content:
    """Under the role of a call stands its JSON, perhaps as the text of a part, in tags, or after a think block."""
    if isinstance(body, list) and any(isinstance(part, dict) and "text" in part for part in body):
        body = read_text(body)
    words = ""
    if isinstance(body, str) and not body.lstrip().startswith(("{", "[")):
        if tagged := _TAGGED_CALL.findall(body):
            words, body = _TAGGED_CALL.sub("", body), tagged
        elif thought := _LEADING_THOUGHT.match(body):
            words, body = thought[0], body[thought.end() :]
    return Content(words=[words.strip()] if words.strip() else [], calls=read_calls(body, repairs))


def _results(message: Json, body: Any, repairs: set[str]) -> Content:
    typed = isinstance(body, list) and any(
        isinstance(part, dict) and part.get("type") in _RESULT_PARTS for part in body
    )
    if typed or message.get("parts"):
        content = read_content(body, repairs)
        if content.results:
            return content
        body = read_text(body)
    failed = bool(message.get("is_error")) or message.get("status") == "error"
    name = first_of(message, "name", "tool_name")
    return Content(results=[LoggedResult(read_result(body), message.get("tool_call_id"), name, failed)])


def _add_calls(message: Json, content: Content, repairs: set[str]) -> None:
    """Some logs write a call twice: as a part or in the old key, and again under `tool_calls`."""
    listed = [call for key in _CALL_KEYS if message.get(key) for call in read_calls(message[key], repairs)]
    if message.get("tool_calls") and message.get("function_call") and listed[-1].call in [c.call for c in listed[:-1]]:
        listed.pop()
    ids = [logged.id for logged in listed if logged.id is not None]
    content.calls = [logged for logged in content.calls if logged.id not in ids and logged not in listed] + listed


def _weight(message: Json) -> int:
    weight = 1
    for key in _MASK_KEYS:
        value = message.get(key)
        if value is None:
            continue
        if is_zero(value):
            weight = 0
        elif str(value).lower() not in ("1", "1.0", "true"):
            raise BadRecord("malformed_record", f"{key} is {value!r:.20}, not 0 or 1")
    return weight


def is_zero(mark: Any) -> bool:
    """Whether a weight or a flag is off, also as a table would write it."""
    return str(mark).lower() in ("0", "0.0", "false")
