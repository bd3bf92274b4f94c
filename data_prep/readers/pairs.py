"""Preference rows of TRL, ms-swift and LLaMA-Factory: a prompt with two replies, or two whole conversations."""

import json
import re
from dataclasses import replace
from typing import Any

from tooltune.data_prep.readers.bodies import MESSAGE_KEYS, is_list_of_objects, read_body, read_messages
from tooltune.data_prep.readers.sharegpt import conversation
from tooltune.data_prep.readers.thoughts import with_thought_apart
from tooltune.messages.chat import Message, read_role
from tooltune.messages.faults import BadRecord
from tooltune.messages.literals import read_list
from tooltune.trace import Json, Trace, Turn, as_history

_REJECTED = ("rejected_messages", "rejected_response")


def is_pair(row: Json) -> bool:
    """Beside whole messages, a text under `chosen` is only a note on them."""
    if "messages" in row and any(row.get(key) for key in _REJECTED):
        return True
    if not {"chosen", "rejected"} <= row.keys() or row["chosen"] is None:
        return False
    return not row.keys() & {"messages", "conversations"} or bool(re.match(r"""[\s\[]*\{\s*["']""", str(row["chosen"])))


def _as_trl(row: Json, repairs: set[str]) -> Json:
    """ms-swift has the chosen side in `messages`, and LLaMA-Factory the prompt in `conversations`."""
    if row.get("conversations"):
        sides = {key: conversation({"conversations": row[key]}, repairs) for key in ("chosen", "rejected")}
        return {**row, **sides, "prompt": conversation(row, repairs)}
    if row.get("chosen") is not None:
        return row
    messages = read_list(row["messages"], repairs, "malformed_record")
    roles = [read_role(message.get("role")) for message in messages]
    # A rejected response stands for all after the user's last turn if it is a list, and else for the last message.
    rejected = row.get("rejected_messages") or row["rejected_response"]
    asked = len(roles) - roles[::-1].index("user") if is_list_of_objects(rejected) else len(roles) - 1
    return {**row, "prompt": messages[:asked], "chosen": messages[asked:], "rejected": rejected}


def read_pair(row: Json, repairs: set[str]) -> Trace:
    """The trace ends where the two sides first differ, and that step is its only target."""
    row = _as_trl(row, repairs)
    settings = {key: value for key, value in row.items() if key not in MESSAGE_KEYS}
    body = read_body(settings | {"prompt": row.get("prompt") or row.get("messages") or []}, repairs)
    sides = []
    for key in ("chosen", "rejected"):
        messages = _messages(row[key], repairs)
        repeats_the_prompt = any(message.role == "user" for message in messages[:2])
        whole = messages if repeats_the_prompt and messages[0].role != "assistant" else [*body.messages, *messages]
        sides.append(replace(body, messages=whole).trace(repairs).turns)
    chosen, rejected = sides
    fork = next((place for place, pair in enumerate(zip(*sides, strict=False)) if _differ(*pair)), None)
    if fork is None:
        raise BadRecord("same_sides", "chosen and rejected do not differ in any step that both have")
    if chosen[fork].role != "assistant" or rejected[fork].role != "assistant":
        raise BadRecord("different_prompts", "chosen and rejected first differ in a turn that is not the assistant's")
    if max(map(len, sides)) > fork + 1:
        repairs.add("pair_cut_at_first_difference")
    history = as_history(chosen[:fork])
    return Trace("", body.tools, (*history, chosen[fork]), rejected=with_thought_apart(rejected[fork], repairs))


def _differ(one: Turn, other: Turn) -> bool:
    """As JSON, since Python takes true for 1."""
    calls = [json.dumps([call.to_json() for call in turn.calls], sort_keys=True) for turn in (one, other)]
    return one != other or calls[0] != calls[1]


def _messages(side: Any, repairs: set[str]) -> list[Message]:
    if isinstance(side, str) and not is_list_of_objects(side):
        side = {"role": "assistant", "content": side}
    return read_messages([side] if isinstance(side, dict) else side, "messages", repairs)
