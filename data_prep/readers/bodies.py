"""The body of a request, which is also the shape of most training rows: messages, tools and a system prompt."""

import re
from dataclasses import dataclass
from typing import Any

from tooltune.data_prep.readers import langchain
from tooltune.data_prep.readers.common import system_turns
from tooltune.messages.chat import Message, is_zero, read_message
from tooltune.messages.faults import BadRecord
from tooltune.messages.keys import first_of, holds_call, unknown_key
from tooltune.messages.literals import read_list, unpack
from tooltune.messages.parts import read_text
from tooltune.messages.responses import read_items
from tooltune.messages.tools import read_tools
from tooltune.messages.turns import to_turns
from tooltune.trace import Json, Tool, Trace, Turn

MESSAGE_KEYS = ("messages", "contents", "input", "prompt")
_SYSTEM_KEYS = (
    *("system", "system_prompt", "systemPrompt", "system_message"),
    *("instructions", "systemInstruction", "system_instruction"),
)
_TOOL_KEYS = ("tools", "functions", "available_tools")
# Bedrock keeps the tools, and Gemini's SDK the tools and the system prompt, one level down.
_SETTINGS_KEYS = ("toolConfig", "config")
_READ = {*_SYSTEM_KEYS, *_TOOL_KEYS, *_SETTINGS_KEYS, "messages", "contents", "conversations", "answers", "calling"}
# What is known to stand beside a conversation, and not to be a part of it.
_IGNORED = {
    *("metadata", "meta", "extra_info", "tool_choice", "response_format", "text"),
    *("ground_truth", "expected", "reference", "verdict", "rejected", "rejected_response", "rejected_messages"),
}
_PART_OF_CONVERSATION = re.compile(
    r"sys(tem)?_?(prompt|message|text)s?|instruction|developer|prompt|input|history|completion|chosen"
    r"|(final_?)?(response|output|answer)|(tool|function)_?(call|result|response|output)s?|observations?"
    r"|(loss_?)?masks?",
    re.IGNORECASE,
)
_STORED_ELSEWHERE = ("conversation", "cachedContent", "cached_content")
# Keywords of Gemini's schemas, as its Python SDK spells them.
_SNAKE_KEYWORDS = re.compile(r"any_of|(min|max)_(items|length|properties)|additional_properties")


@dataclass(frozen=True)
class Body:
    tools: tuple[Tool, ...]
    system: str
    messages: list[Message]

    def trace(self, repairs: set[str]) -> Trace:
        return Trace("", self.tools, _with_system(self.system, to_turns(self.messages, repairs)))


def read_chat(row: Json, repairs: set[str]) -> Trace:
    """A whole conversation in any vendor's request shape."""
    return read_body(row, repairs).trace(repairs)


def read_body(row: Json, repairs: set[str]) -> Body:
    key = next(key for key in MESSAGE_KEYS if key in row)
    settings = row
    for inner in (row.get(name) for name in _SETTINGS_KEYS):
        if isinstance(inner, dict):
            settings = {**inner, **settings}
    for name in _STORED_ELSEWHERE:
        if key != "messages" and settings.get(name):
            raise BadRecord("missing_history", f"the request builds on a stored {name}, which is not in the log")
    given = next((settings[name] for name in _TOOL_KEYS if settings.get(name)), None)
    tools = read_tools(_in_camel_case(given) if key == "contents" else given, repairs)
    return Body(tools, read_system(settings), read_messages(row[key], key, repairs))


def read_system(row: Json) -> str:
    """The system prompt that stands beside the messages, if any."""
    texts = []
    for value in filter(None, map(row.get, _SYSTEM_KEYS)):
        texts.append(read_text(value["parts"] if isinstance(value, dict) and "parts" in value else value))
    return "\n\n".join(dict.fromkeys(texts))


def read_messages(value: Any, key: str, repairs: set[str]) -> list[Message]:
    """The messages under one of `MESSAGE_KEYS`, which says whose conventions they follow."""
    if isinstance(value, str) and key != "messages" and not is_list_of_objects(value):
        value = [{"role": "user", "content": value}]
    value = unpack(value, repairs, "malformed_record")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) and not _is_pair(value[0]):
        value = value[0]  # LangChain logs a batch of one.
    if isinstance(value, list):
        value = [langchain.as_chat(each) if langchain.is_langchain(each) else each for each in value]
    if key in ("input", "output"):
        return read_items(value, repairs)
    messages = read_list(value, repairs, "malformed_record")
    if key == "contents":
        messages = [{**message, "role": message.get("role") or "user"} for message in messages]
    return [read_message(message, repairs) for message in messages]


def _is_pair(value: list[Any]) -> bool:
    return bool(value) and isinstance(value[0], str)


def is_list_of_objects(value: Any) -> bool:
    """Also true of such a list that a table stores as a string."""
    if isinstance(value, str):
        return bool(re.match(r"""\s*\[\s*\{\s*["']""", value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _with_system(system: str, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    if not system or not turns or turns[0].role != "system":
        return (*system_turns(system), *turns)
    texts = dict.fromkeys(filter(None, [system, turns[0].content]))
    return (Turn("system", "\n\n".join(texts)), *turns[1:])


def _in_camel_case(value: Any, names: bool = False) -> Any:
    """`names` is set where the keys are parameters' names, and not keywords."""
    if isinstance(value, list):
        return [_in_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    changed = {}
    for key, item in value.items():
        if not names and key in ("parameters_json_schema", "parametersJsonSchema", "default", "example"):
            changed[key] = item
            continue
        if not names and _SNAKE_KEYWORDS.fullmatch(key):
            key = re.sub(r"_(\w)", lambda match: match[1].upper(), key)
        if not names and re.fullmatch("(min|max)[A-Z].*", key) and str(item).isdigit():
            item = int(item)  # Its REST form writes these as strings.
        changed[key] = _in_camel_case(item, names=key == "properties" and not names)
    return changed


def refuse_unread(row: Json, trace: Trace, read: tuple[str, ...] = ()) -> None:
    """Raises if a key beside the conversation holds a part of it that was not read, or says not to train on it."""
    # A label of 0 may be a class, but false is KTO's mark for a bad reply.
    if str(first_of(row, "label", "kto_tag")).lower() == "false" or is_zero(first_of(row, "weight", "loss_weight")):
        raise BadRecord("marked_invalid", "the row is marked as not to be learned")
    for key, value in row.items():
        if key in _READ or key in _IGNORED or key in read or not value or isinstance(value, int | float):
            continue
        if isinstance(value, str) and any(value.strip() in turn.content for turn in trace.turns):
            continue
        if _PART_OF_CONVERSATION.fullmatch(key) or holds_call(value):
            raise unknown_key(key, "the row")
