"""Raw Glaive v2: one string for the system prompt and one for the whole chat."""

import re

from tooltune.data_prep.ledger import BadRecord
from tooltune.data_prep.readers.common import flattened, json_values, read_call, read_calls, read_tools
from tooltune.trace import Json, Trace, Turn

_SPEAKER = re.compile(r"(?:^|\n)\s*(USER|ASSISTANT|FUNCTION RESPONSE):")
# The arguments stand in single quotes with nothing escaped, so no JSON parser takes the whole call.
_CALL = re.compile(r"""\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*'(.*)'\s*\}""", re.DOTALL)


def read_glaive(row: Json, repairs: set[str]) -> Trace:
    system = row.get("system") or ""
    tools = read_tools(flattened(json_values("".join(system.partition("{")[1:]))), repairs)
    repairs.add("boilerplate_removed")
    before, *parts = _SPEAKER.split(row["chat"].replace("<|endoftext|>", "\n"))
    if before.strip():
        raise BadRecord("malformed_record", "the chat does not start with a speaker")
    turns = [_turn(speaker, text.strip(), repairs) for speaker, text in zip(parts[::2], parts[1::2], strict=True)]
    return Trace("", tools, tuple(turns))


def _turn(speaker: str, text: str, repairs: set[str]) -> Turn:
    if speaker != "ASSISTANT":
        return Turn("user" if speaker == "USER" else "tool", text)
    words, _, call = text.partition("<functioncall>")
    if match := _CALL.fullmatch(call.strip()):
        arguments = match[2].replace("\\'", "'")
        return Turn("assistant", words.strip(), (read_call({"name": match[1], "arguments": arguments}, repairs),))
    return Turn("assistant", words.strip(), read_calls(call, repairs))
