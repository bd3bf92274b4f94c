"""TRL's preference rows: a prompt with a chosen and a rejected reply, or two whole conversations."""

from dataclasses import replace
from typing import Any

from tooltune.data_prep.readers.bodies import MESSAGE_KEYS, is_list_of_objects, read_body, read_messages
from tooltune.data_prep.readers.common import with_thought_apart
from tooltune.messages.chat import Message
from tooltune.messages.faults import BadRecord
from tooltune.trace import Json, Trace, as_history


def is_pair(row: Json) -> bool:
    """Beside whole messages, a text under `chosen` is only a note on them."""
    if not {"chosen", "rejected"} <= row.keys() or row["chosen"] is None or "conversations" in row:
        return False
    return "messages" not in row or is_list_of_objects(row["chosen"])


def read_pair(row: Json, repairs: set[str]) -> Trace:
    """The trace ends where the two sides first differ, and that step is its only target."""
    settings = {key: value for key, value in row.items() if key not in MESSAGE_KEYS}
    body = read_body(settings | {"prompt": row.get("prompt") or row.get("messages") or []}, repairs)
    sides = []
    for key in ("chosen", "rejected"):
        messages = _messages(row[key], repairs)
        repeats_the_prompt = any(message.role == "user" for message in messages[:2])
        whole = messages if repeats_the_prompt and messages[0].role != "assistant" else [*body.messages, *messages]
        sides.append(replace(body, messages=whole).trace(repairs).turns)
    chosen, rejected = sides
    fork = next((place for place, pair in enumerate(zip(*sides, strict=False)) if pair[0] != pair[1]), None)
    if fork is None:
        raise BadRecord("same_sides", "chosen and rejected do not differ in any step that both have")
    if chosen[fork].role != "assistant" or rejected[fork].role != "assistant":
        raise BadRecord("different_prompts", "chosen and rejected first differ in a turn that is not the assistant's")
    if max(map(len, sides)) > fork + 1:
        repairs.add("pair_cut_at_first_difference")
    history = as_history(chosen[:fork])
    return Trace("", body.tools, (*history, chosen[fork]), rejected=with_thought_apart(rejected[fork], repairs))


def _messages(side: Any, repairs: set[str]) -> list[Message]:
    if isinstance(side, str) and not is_list_of_objects(side):
        side = {"role": "assistant", "content": side}
    return read_messages([side] if isinstance(side, dict) else side, "messages", repairs)
