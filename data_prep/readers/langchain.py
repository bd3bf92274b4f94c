"""LangChain's messages, in each way that it saves them, as chat messages."""

from typing import Any

from tooltune.messages.faults import BadRecord
from tooltune.trace import Json

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "function", "chat": None}
# `artifact` is the part of a result that is not sent to the model.
_IGNORED = {"response_metadata", "usage_metadata", "example", "artifact", "tool_call_chunks", "chunk_position"}
_IGNORED_EXTRAS = {"__openai_role__", "__gemini_function_call_thought_signatures__", "__openai_function_call_ids__"}


def is_langchain(message: Any) -> bool:
    if isinstance(message, list | tuple):
        return len(message) == 2 and isinstance(message[0], str)
    return isinstance(message, dict) and (
        "lc" in message or "additional_kwargs" in message or _kind(message.get("type")) in _ROLES
    )


def _kind(name: Any) -> str:
    return str(name).lower().removesuffix("chunk").removesuffix("message")


def as_chats(messages: list[Any]) -> list[Any]:
    """Messages of other kinds stay as they are. Langfuse's handler gives a result its tool's name as its role."""
    chats = [_as_chat(message) if is_langchain(message) else message for message in messages]
    called: set[Any] = set()
    for place, chat in enumerate(chats):
        if not isinstance(chat, dict):
            continue
        if isinstance(calls := chat.get("tool_calls"), list):
            specs = (call.get("function", call) for call in calls if isinstance(call, dict))
            called = {spec.get("name") for spec in specs if isinstance(spec, dict)} - {"user", "assistant", "system"}
        elif isinstance(chat.get("role"), str) and chat["role"] in called:
            chats[place] = {**chat, "role": "tool", "name": chat["role"]}
    return chats


def _as_chat(message: Any) -> Json:
    """Takes `dumpd`, `message_to_dict`, `model_dump`, and a pair of role and content."""
    if not isinstance(message, dict):
        return {"role": message[0], "content": message[1]}
    if "lc" in message:
        kind = _kind(message["id"][-1])
        fields = _opened(message, "kwargs", ("lc", "type", "id"))
    else:
        kind = _kind(message.get("type"))
        fields = _opened(message, "data", ()) if isinstance(message.get("data"), dict) else message
    if fields.get("invalid_tool_calls"):
        raise BadRecord("unreadable_arguments", "the log holds a call that LangChain could not parse")
    chat = {key: value for key, value in fields.items() if key not in _IGNORED}
    # The vendor's own message, whose calls LangChain has usually parsed into `tool_calls` already.
    extras = chat.pop("additional_kwargs", None) or {}
    repeated = {"tool_calls", "function_call"} if chat.get("tool_calls") else set()
    for key in extras.keys() - _IGNORED_EXTRAS - repeated:
        chat[key] = chat.get(key) or extras[key]
    chat["role"] = fields.get("role") or _ROLES.get(kind) or kind
    return chat


def _opened(message: Json, key: str, envelope: tuple[str, ...]) -> Json:
    """The fields under the key. Any stray key beside it is kept, so that it is not lost unseen."""
    beside = {name: value for name, value in message.items() if name != key and name not in envelope}
    return {**beside, **message[key]}


def stop_reason(message: Json) -> Any:
    """Why the model stopped, as the vendor put it."""
    facts = (message.get("kwargs") or message.get("data") or message).get("response_metadata") or {}
    return facts.get("finish_reason") or facts.get("stop_reason") or facts.get("stopReason")
