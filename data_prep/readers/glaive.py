"""Raw Glaive v2: one string for the system prompt and one for the whole chat."""

import re

from tooltune.data_prep.readers import boilerplate
from tooltune.data_prep.readers.common import call_of, calls_of, json_values, system_turns
from tooltune.messages.faults import BadRecord
from tooltune.messages.tools import read_tools
from tooltune.trace import Json, Trace, Turn

_SPEAKER = re.compile(r"(?:^|\n)\s*(USER|ASSISTANT|FUNCTION RESPONSE):")
# The arguments stand in single quotes with nothing escaped, so no JSON parser takes the whole call.
_CALL = re.compile(r"""\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*'(.*)'\s*\}""", re.DOTALL)


def read_glaive(row: Json, repairs: set[str]) -> Trace:
    opening, brace, listed = (row.get("system") or "").partition("{")
    functions, closing = json_values(brace + listed)
    system = boilerplate.without(boilerplate.GLAIVE, repairs, opening, closing)
    before, *parts = _SPEAKER.split(row["chat"].replace("<|endoftext|>", "\n"))
    if before.strip():
        raise BadRecord("malformed_record", "the chat does not start with a speaker")
    turns = [_turn(speaker, text.strip(), repairs) for speaker, text in zip(parts[::2], parts[1::2], strict=True)]
    return Trace("", read_tools(functions, repairs), (*system_turns(system), *turns))


def _turn(speaker: str, text: str, repairs: set[str]) -> Turn:
    if speaker != "ASSISTANT":
        return Turn("user" if speaker == "USER" else "tool", text)
    words, _, call = text.partition("<functioncall>")
    if match := _CALL.fullmatch(call.strip()):
        arguments = match[2].replace("\\'", "'")
        return Turn("assistant", words.strip(), (call_of({"name": match[1], "arguments": arguments}, repairs),))
    return Turn("assistant", words.strip(), calls_of(call, repairs))
