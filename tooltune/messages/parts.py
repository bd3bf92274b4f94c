"""Reads a message's content. Logs mix the vendors' parts, so every kind is known wherever it stands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tooltune.messages.calls import LoggedCall, read_call, read_calls
from tooltune.messages.faults import BadRecord
from tooltune.messages.keys import first_of, refuse_unknown
from tooltune.messages.literals import unpack
from tooltune.trace import Json
from tooltune.utils.files import dumps


@dataclass(frozen=True, slots=True)
class LoggedResult:
    """A tool's result, with what the log says of the call that it answers."""

    text: str
    call_id: str | None = None
    name: str | None = None
    failed: bool = False


@dataclass(slots=True)
class Content:
    """What the parts of one message hold."""

    words: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[LoggedCall] = field(default_factory=list)
    results: list[LoggedResult] = field(default_factory=list)


# Keys that any part may carry, and that a model neither reads nor writes.
_IGNORED = frozenset(
    {
        *("type", "id", "index", "status", "metadata", "extras", "_meta", "cache_control", "parsed"),
        *("annotations", "citations", "logprobs", "providerOptions", "providerMetadata"),
        *("signature", "thoughtSignature", "thought_signature", "encrypted_content"),
    }
)
_TEXT_KEYS = ("text", "content", "value", "refusal")
_THOUGHT_KEYS = ("thinking", "reasoning", "content", "text", "value", "summary")
_RESULT_KEYS = ("content", "response", "result", "output")
_RESULT_IDS = ("tool_use_id", "toolUseId", "call_id", "toolCallId", "id")
_KNOWN_IN_TEXT = _IGNORED | {*_TEXT_KEYS, "thought"}
_KNOWN_IN_THOUGHT = _IGNORED | {*_THOUGHT_KEYS}
_KNOWN_IN_RESULT = _IGNORED | {*_RESULT_KEYS, *_RESULT_IDS, "name", "toolName", "is_error", "isError", "caller"}
_TEXT_KINDS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_MEDIA = frozenset(
    {
        *("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url"),
        *("file", "input_file", "document", "blob", "uri", "inlineData", "inline_data", "fileData", "file_data"),
    }
)
_MEDIA_KEYS = _MEDIA | {"source", "data", "base64", "file_id", "value"}


def read_content(value: Any, repairs: set[str]) -> Content:
    """Takes a string, a list of parts, or one part. A part of an unknown kind is refused."""
    content = Content()
    if value is None:
        return content
    for part in value if isinstance(value, list) else [value]:
        if isinstance(part, dict):
            _read_part(part, content, repairs)
        elif isinstance(part, list):
            raise BadRecord("unknown_part", "a content part is a list")
        elif part is not None:
            content.words.append(part if isinstance(part, str) else dumps(part))
    return content


def read_text(value: Any) -> str:
    """Content that may hold only words."""
    if isinstance(value, str):
        return value
    content = read_content(value, set())
    if content.calls or content.results or content.thoughts:
        raise BadRecord("unknown_part", "a call, a result or a thought stands where only words may")
    return "\n".join(content.words)


def read_result(value: Any) -> str:
    """A tool's result is text, content parts, or any other JSON value."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and any(map(_is_result_part, value)):
        return read_text(value)
    return dumps(value)


def _is_result_part(part: Any) -> bool:
    """Tells a content part from a result's own JSON, which may have a `type` as well."""
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        return False
    if kind in _TEXT_KINDS:
        return isinstance(part.get("text"), str) or part.keys() in ({"type", "value"}, {"type", "content"})
    return kind in _MEDIA and bool(part.keys() & _MEDIA_KEYS or len(part) == 1)


def _read_part(part: Json, content: Content, repairs: set[str]) -> None:
    kind = part.get("type")
    if kind is None:
        _read_keyed_part(part, content, repairs)
    elif kind in _TYPED:
        _TYPED[kind](part, content, repairs)
    else:
        raise _not_read(kind)


def _read_keyed_part(part: Json, content: Content, repairs: set[str]) -> None:
    """Gemini and Bedrock name a part's kind by its one key."""
    if part.get("text") is not None:
        _words(part, content, repairs)
        return
    for key, value in part.items():
        if value is None or key in _IGNORED or key in ("cachePoint", "thought"):
            continue
        if key not in _KEYED:
            raise _not_read(key)
        _KEYED[key](value, content, repairs)


def _not_read(kind: str) -> BadRecord:
    return BadRecord("not_text" if kind in _MEDIA else "unknown_part", f"a content part of type {kind!r:.60}")


def _words(part: Json, content: Content, repairs: set[str]) -> None:
    refuse_unknown(part, _KNOWN_IN_TEXT, "a text part")
    texts = [part[key] for key in _TEXT_KEYS if part.get(key) is not None]
    if len(texts) != 1 or not isinstance(texts[0], str):
        raise BadRecord("unknown_part", "a text part does not hold one string")
    if part.get("thought"):
        content.thoughts.append(texts[0])
    else:
        content.words.append(texts[0])


def _thought(part: Json, content: Content, repairs: set[str]) -> None:
    refuse_unknown(part, _KNOWN_IN_THOUGHT, "a reasoning part")
    if given := next((part[key] for key in _THOUGHT_KEYS if part.get(key)), None):
        content.thoughts.append(read_text(given))
    elif part.get("encrypted_content"):
        _encrypted_thought(part, content, repairs)


def _encrypted_thought(part: Json, content: Content, repairs: set[str]) -> None:
    repairs.add("encrypted_thought_removed")


def _bedrock_thought(part: Json, content: Content, repairs: set[str]) -> None:
    refuse_unknown(part, {"reasoningText", "redactedContent"}, "a reasoning part")
    if part.get("reasoningText"):
        _thought(part["reasoningText"], content, repairs)
    else:
        _encrypted_thought(part, content, repairs)


def _call(part: Json, content: Content, repairs: set[str]) -> None:
    if "value" in part:  # LLaMA-Factory.
        refuse_unknown(part, _IGNORED | {"value"}, "a call")
        content.calls += read_calls(part["value"], repairs)
    else:
        content.calls.append(read_call(part, repairs))


def _result(part: Json, content: Content, repairs: set[str]) -> None:
    refuse_unknown(part, _KNOWN_IN_RESULT, "a result")
    text = read_result(first_of(part, *_RESULT_KEYS))
    if text.startswith('{"type": "function_result"'):  # Microsoft's Agent Framework logs its own wrapper.
        text = read_result(unpack(text, repairs, "malformed_record").get("result"))
    failed = bool(first_of(part, "is_error", "isError")) or part.get("status") == "error"
    content.results.append(LoggedResult(text, first_of(part, *_RESULT_IDS), first_of(part, "name", "toolName"), failed))


def _vercel_result(part: Json, content: Content, repairs: set[str]) -> None:
    """The AI SDK wraps a result with its type: text, json, content, or an error of one of those."""
    output = part.get("output")
    if isinstance(output, dict) and {"type", "value"} <= output.keys() <= {"type", "value", "providerOptions"}:
        part = {**part, "output": output["value"], "isError": output["type"].startswith("error")}
    _result(part, content, repairs)


def _dotnet_thought(part: Json, content: Content, repairs: set[str]) -> None:
    inner = part["content"]
    _thought({"text": inner.get("text"), "encrypted_content": inner.get("protectedData")}, content, repairs)


def _bedrock_result(part: Json, content: Content, repairs: set[str]) -> None:
    blocks = part.get("content") or []
    texts = [dumps(block["json"]) if block.keys() == {"json"} else read_text(block) for block in blocks]
    _result({**part, "content": "\n".join(texts)}, content, repairs)


def _gemini_result(part: Json, content: Content, repairs: set[str]) -> None:
    """The response must be an object, so clients wrap anything else under one key."""
    response = part.get("response")
    if isinstance(response, dict) and response.keys() in ({"output"}, {"result"}):
        (response,) = response.values()
    _result({**part, "response": response}, content, repairs)


_PartReader = Callable[[Json, Content, set[str]], None]
_TYPED: dict[str, _PartReader] = {
    **dict.fromkeys(_TEXT_KINDS, _words),
    **dict.fromkeys(("thinking", "reasoning"), _thought),
    "redacted_thinking": _encrypted_thought,
    **dict.fromkeys(("tool_use", "tool_call", "tool-call", "tool_calls", "function_call"), _call),
    "tool-result": _vercel_result,
    "Microsoft.Extensions.AI.TextReasoningContent": _dotnet_thought,
    **dict.fromkeys(("tool_result", "tool_call_response", "function_call_output"), _result),
}
_KEYED: dict[str, _PartReader] = {
    **dict.fromkeys(("toolUse", "functionCall", "function_call"), _call),
    **dict.fromkeys(("functionResponse", "function_response"), _gemini_result),
    "toolResult": _bedrock_result,
    "reasoningContent": _bedrock_thought,
}
