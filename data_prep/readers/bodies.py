"""The body of a request, which is also the shape of most training rows: messages, tools and a system prompt."""

import re
from dataclasses import dataclass
from typing import Any

from tooltune.data_prep.readers import langchain
from tooltune.data_prep.readers.common import system_turns
from tooltune.data_prep.readers.settings import PLACES, definitions, is_definition, settings_in, tool_choice
from tooltune.messages.chat import Message, read_message
from tooltune.messages.faults import BadRecord, Dropped
from tooltune.messages.keys import holds_call, unknown_key
from tooltune.messages.literals import read_list, unpack
from tooltune.messages.parts import read_text
from tooltune.messages.responses import read_items
from tooltune.messages.tools import read_tools
from tooltune.messages.turns import CallIds, turns_with_ids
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
    *("metadata", "meta", "extra_info", "tool_choice", "function_call", "response_format", "text"),
    *("ground_truth", "expected", "reference", "verdict", "rejected", "rejected_response", "rejected_messages"),
}
_PART_OF_CONVERSATION = re.compile(
    r"sys(tem)?_?(prompt|message|text)s?|instruction|developer|prompt|input|history|completion|chosen"
    r"|(final_?)?(response|output|answer)|(tool|function)_?(call|result|response|output)s?|observations?"
    r"|(loss_?)?masks?",
    re.IGNORECASE,
)
_OUTCOME_KEYS = frozenset(
    {
        *("label", "kto_tag", "weight", "loss_weight", "reward", "score", "feedback", "outcome"),
        *("resolved", "success", "is_success", "passed", "correct", "is_correct", "solved"),
    }
)
_BAD_OUTCOME = re.compile(
    r"false|0(\.0*)?|-[\d.]+|bad|negative|thumbs[-_ ]?down|fail(ed|ure)?|incorrect", re.IGNORECASE
)
_STORED_ELSEWHERE = ("conversation", "cachedContent", "cached_content")
# Keywords of Gemini's schemas, as its Python SDK spells them.
_SNAKE_KEYWORDS = re.compile(r"any_of|(min|max)_(items|length|properties)|additional_properties")


@dataclass(frozen=True)
class LoggedBody:
    """`choice` is the request's `tool_choice`, where that leaves the model none."""

    tools: tuple[Tool, ...]
    system: str
    messages: list[Message]
    choice: str | None = None

    def trace(self, repairs: set[str]) -> Trace:
        return self.trace_with_ids(repairs)[0]

    def trace_with_ids(self, repairs: set[str]) -> tuple[Trace, dict[int, CallIds]]:
        """The trace, and the log's ids of the calls by the place of their turn."""
        pairs = turns_with_ids(self.messages, repairs)
        turns = _with_system(self.system, tuple(turn for turn, _ in pairs))
        ids = {place: ids for place, (_, ids) in enumerate(pairs, len(turns) - len(pairs)) if ids}
        return Trace("", self.tools, turns), ids


def read_chat(row: Json, repairs: set[str]) -> Trace:
    """A whole conversation in any vendor's request shape."""
    return read_body(row, repairs).trace(repairs)


def read_body(row: Json, repairs: set[str]) -> LoggedBody:
    key = next(key for key in MESSAGE_KEYS if key in row)
    settings = row
    for inner in (row.get(name) for name in _SETTINGS_KEYS):
        if isinstance(inner, dict):
            settings = {**inner, **settings}
    for name in _STORED_ELSEWHERE:
        if key != "messages" and settings.get(name):
            raise BadRecord("missing_history", f"the request builds on a stored {name}, which is not in the log")
    given = next((settings[name] for name in _TOOL_KEYS if settings.get(name)), None)
    listed, inside = _without_definitions(_listed(row[key], key, repairs))
    apart = settings_in(*map(row.get, PLACES)) if not row.keys().isdisjoint(PLACES) else {}
    given = given or inside or apart.get("tools")
    tools = read_tools(_in_camel_case(given) if key == "contents" else given, repairs)
    choice = tool_choice(settings) or tool_choice(apart)
    return LoggedBody(tools, read_system(settings), read_messages(listed, key, repairs), choice)


def _without_definitions(messages: Any) -> tuple[Any, list[Json]]:
    """Some logs keep the tools on a message, or add each as if it were a result."""
    if not isinstance(messages, list):
        return messages, []
    kept, tools = [], []
    for message in messages:
        if not isinstance(message, dict):
            kept.append(message)
        elif message.get("role") == "tool" and not message.get("tool_call_id") and _defines(message.get("content")):
            tools.append(message["content"])
        elif message.get("functions") or message.get("tools"):
            listed = definitions(message.get("functions") or message["tools"])
            tools += listed or []
            kept.append({**message, "functions": None, "tools": None} if listed else message)
        else:
            kept.append(message)
    return kept, tools


def _defines(content: Any) -> bool:
    """A result may have a name and a description too, but no schema."""
    has_schema = isinstance(content, dict) and content.keys() & {"function", "parameters", "input_schema"}
    return bool(has_schema) and is_definition(content)


def read_system(row: Json) -> str:
    """The system prompt that stands beside the messages, if any."""
    texts = []
    for value in filter(None, map(row.get, _SYSTEM_KEYS)):
        texts.append(read_text(value["parts"] if isinstance(value, dict) and "parts" in value else value))
    return "\n\n".join(dict.fromkeys(texts))


def read_messages(value: Any, key: str, repairs: set[str]) -> list[Message]:
    """The messages under one of `MESSAGE_KEYS`, which says whose conventions they follow."""
    value = _listed(value, key, repairs)
    if isinstance(value, list):
        value = langchain.as_chats(value)
    if key in ("input", "output"):
        return read_items(value, repairs)
    messages = read_list(value, repairs, "malformed_record")
    if key == "contents":
        messages = [{**message, "role": message.get("role") or "user"} for message in messages]
    return [read_message(message, repairs) for message in messages]


def _listed(value: Any, key: str, repairs: set[str]) -> Any:
    if isinstance(value, str) and key != "messages" and not is_list_of_objects(value):
        return [{"role": "user", "content": value}]
    value = unpack(value, repairs, "malformed_record")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) and not _is_pair(value[0]):
        return value[0]  # LangChain logs a batch of one.
    return value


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


def marked_bad(row: Json) -> Dropped | None:
    """Why the row's own marks say not to learn from it, if they do."""
    for key in _OUTCOME_KEYS.intersection(row):
        if _BAD_OUTCOME.fullmatch(str(row[key]).strip()):
            return Dropped("marked_invalid", f"{key} is {row[key]}")
    return None


def refuse_unread(row: Json, trace: Trace, read: tuple[str, ...] = ()) -> None:
    """Raises if a key beside the conversation holds a part of it that was not read."""
    for key, value in row.items():
        if key in _READ or key in _IGNORED or key in read or not value or isinstance(value, int | float):
            continue
        if isinstance(value, str) and any(value.strip() in turn.content for turn in trace.turns):
            continue
        if _PART_OF_CONVERSATION.fullmatch(key) or holds_call(value):
            raise unknown_key(key, "the row")
