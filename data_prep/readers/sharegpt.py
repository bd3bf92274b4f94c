"""The `from` and `value` family: ShareGPT function calling, Hermes and ToolACE."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from tooltune.data_prep.readers import boilerplate
from tooltune.data_prep.readers.bodies import read_body, read_chat
from tooltune.data_prep.readers.common import call_of, json_values, system_turns
from tooltune.data_prep.readers.thoughts import with_thought_apart
from tooltune.messages.calls import LoggedCall
from tooltune.messages.faults import BadRecord
from tooltune.messages.literals import DECODER, check_value, loose, read_list
from tooltune.messages.parts import LoggedResult
from tooltune.messages.tools import read_tools
from tooltune.messages.turns import result_turns
from tooltune.trace import Call, Json, Tool, Trace, Turn
from tooltune.utils.files import dumps

TOOLACE_MARK = "list of functions in JSON format that you can invoke"
# ToolACE also lists tools in YAML, XML and more, and asks for calls in hundreds of made-up notations.
TOOLACE_ANY_MARK = re.compile(r"(?:Here is a )?list of functions in [\w -]{1,20} format that you can invoke")
_ASKED_NOTATION = re.compile(r"Put it in the format of\s*(.{0,40})")
_HERMES_TOOLS = re.compile(r"<tools>(?:\s|\\n)*([\[{].*?)(?:\s|\\n)*</tools>", re.DOTALL)
_HERMES_REPLY = re.compile(r"\}\s*</tool_call>\s*(?:$|<tool_response>)")
_RESULTS_IN_REPLY = re.compile(r"(?<=</tool_call>)((?:\s*<tool_response>.*?</tool_response>)+)", re.DOTALL)
_RESULT_NAME = re.compile(r"""\{\s*["']name["']:\s*["']([^"']+)["']""")
_PADDING = re.compile(r"^(?:\s|\\n)+|(?:\s|\\n)+$")
_PIECE = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[()\[\]{},]""", re.DOTALL)
_CHAT_KEYS = {"from": "role", "value": "content"}


def conversation(row: Json, repairs: set[str]) -> list[Json]:
    """The row's turns under OpenAI's key names."""
    return [as_chat(turn) for turn in read_list(row["conversations"], repairs, "malformed_record")]


def as_chat(turn: Json) -> Json:
    if turn.keys() == _CHAT_KEYS.keys():
        return {"role": turn["from"], "content": turn["value"]}
    if turn.get("value") and turn.get("content") not in (None, turn["value"]):
        raise BadRecord("malformed_record", "a turn has both a value and other content")
    return {_CHAT_KEYS.get(key, key): item for key, item in turn.items() if item is not None}


def read_sharegpt(row: Json, repairs: set[str]) -> Trace:
    return read_body({**row, "messages": conversation(row, repairs)}, repairs).trace(repairs)


def read_hermes(row: Json, repairs: set[str]) -> Trace:
    """Tools, calls and results stand in tags inside the text."""
    trace = read_sharegpt(row, repairs) if row.get("conversations") else read_chat(row, repairs)
    tools = trace.tools
    turns: list[Turn] = []
    for turn in trace.turns:
        if turn.role == "system" and (listed := _HERMES_TOOLS.search(turn.content)):
            tools = tools or _hermes_tools(listed[1], repairs)
            around = turn.content[: listed.start()], turn.content[listed.end() :]
            turns += system_turns(boilerplate.without(boilerplate.HERMES, repairs, *around))
        elif turn.role == "assistant":
            turns += _hermes_steps(turn, repairs)
        elif turn.role == "tool" or turn.content.lstrip().startswith("<tool_response>"):
            turns += _hermes_results(turn.content)
        else:
            turns.append(turn)
    return Trace("", tools, _paired_by_name(turns))


def is_tagged(message: Json) -> bool:
    """Whether a chat message holds a tool list or a call in Hermes tags, and none in keys of their own."""
    text = message.get("content")
    if not isinstance(text, str) or message.get("tool_calls"):
        return False
    if message.get("role") == "system":
        return bool(_HERMES_TOOLS.search(text))
    return message.get("role") == "assistant" and bool(_HERMES_REPLY.search(text))


def _hermes_tools(text: str, repairs: set[str]) -> tuple[Tool, ...]:
    try:
        return read_tools(json_values(text)[0], repairs)
    except ValueError:
        return read_tools(text, repairs)


def _paired_by_name(turns: list[Turn]) -> tuple[Turn, ...]:
    """A Hermes result is often JSON that opens with its tool's name."""
    paired: list[Turn] = []
    for is_result, run in groupby(turns, key=lambda turn: turn.role == "tool"):
        if is_result:
            names = [(turn.content, _RESULT_NAME.match(turn.content)) for turn in run]
            paired += _answering(paired, [LoggedResult(text, name=name[1] if name else None) for text, name in names])
        else:
            paired += run
    return tuple(paired)


def _answering(earlier: list[Turn], results: list[LoggedResult]) -> list[Turn]:
    calls = earlier[-1].calls if earlier else ()
    return result_turns(results, [LoggedCall(call) for call in calls])


def _hermes_results(text: str) -> list[Turn]:
    """Words that stand outside the tags are the user's."""
    pieces = re.split(r"<tool_response>(.*?)</tool_response>(?=(?:\s|\\n)*(?:<tool_response>|$)|\n)", text, flags=re.S)
    if len(pieces) == 1:
        return [Turn("tool", text.strip())]
    words = _PADDING.sub("", "".join(pieces[::2]))
    return [Turn("tool", result.strip()) for result in pieces[1::2]] + ([Turn("user", words)] if words else [])


def _hermes_steps(turn: Turn, repairs: set[str]) -> Iterator[Turn]:
    """Some sets put a whole run into one reply, with each result after its call."""
    pieces = _RESULTS_IN_REPLY.split(turn.content)
    if len(pieces) > 1:
        repairs.add("run_split_into_steps")
    for place, text in enumerate(pieces):
        if place % 2:
            yield from _hermes_results(text.strip())
        elif text.strip() or not place:
            step = replace(turn, content=text, thought="", calls=()) if place else replace(turn, content=text)
            yield _hermes_reply(with_thought_apart(step, repairs), repairs)


def _hermes_reply(turn: Turn, repairs: set[str]) -> Turn:
    words, opened, rest = turn.content.partition("<tool_call>")
    calls = list(turn.calls)
    while opened:
        rest = _PADDING.sub("", rest)
        try:  # As JSON first, since a string may quote the closing tag.
            value, end = DECODER.raw_decode(rest)
        except ValueError:
            end = len(rest.partition("</tool_call>")[0])
            value = loose(_PADDING.sub("", rest[:end]), repairs, "unreadable_arguments")
        calls.append(call_of(check_value(value), repairs))
        more, opened, rest = rest[end:].partition("<tool_call>")
        if not more.replace("\\n", "").lstrip().startswith("</tool_call>") and "</tool_call>" in more:
            raise BadRecord("invalid_call", "a <tool_call> block holds more than one call")
        words += _PADDING.sub("", more.replace("</tool_call>", "", 1))
    return replace(turn, content=words.strip(), calls=tuple(calls))


def read_toolace(row: Json, repairs: set[str]) -> Trace:
    """The tools stand in the system prompt, and the calls in brackets."""
    system, *rest = read_sharegpt(row, repairs).turns
    if TOOLACE_MARK not in system.content:
        raise BadRecord("unknown_notation", "the system prompt does not list the tools as JSON")
    opening, listed = TOOLACE_ANY_MARK.split(system.content, maxsplit=1)
    functions, closing = json_values(listed.lstrip(":. \r\n"))
    if (asked := _ASKED_NOTATION.search(closing)) and not re.match(r"\[\w+\(", asked[1]):
        raise BadRecord("unknown_notation", f"calls are written as {asked[1]!r}")
    tools = read_tools(functions, repairs)
    turns = list(system_turns(boilerplate.without(boilerplate.TOOLACE, repairs, opening, closing.lstrip("."))))
    for turn in rest:
        if turn.role == "assistant" and re.match(r"\s*\[[^\[\]\n]+\(", turn.content):
            calls = (*turn.calls, *_bracket_calls(turn.content, tools, repairs))
            turns.append(replace(turn, content="", calls=calls))
        elif turn.role == "tool" and turn.content.lstrip().startswith("[{"):
            entries = loose(turn.content, repairs, "malformed_record")
            results = [LoggedResult(dumps(entry.get("results", entry)), name=entry.get("name")) for entry in entries]
            turns += _answering(turns, results)
        else:
            turns.append(turn)
    return Trace("", tools, tuple(turns))


def _bracket_calls(text: str, tools: tuple[Tool, ...], repairs: set[str]) -> Iterator[Call]:
    """Reads `[Tool Name(a=1, b-c="x"), …]`. It is not Python: names hold spaces, hyphens and brackets."""
    rest = text.strip()[1:]
    while rest != "]":
        offered = [tool.name for tool in tools if rest.startswith(tool.name + "(")]
        name = max(offered, key=len, default=rest.partition("(")[0])
        pairs, rest = _until_closed(rest[len(name) + 1 :])
        arguments = {}
        for pair in pairs:
            key, _, value = pair.partition("=")
            arguments[key.strip()] = loose(value, set(), "unreadable_arguments")
        yield Call(name, arguments)
        rest = rest.lstrip(", \n")


def _until_closed(text: str) -> tuple[list[str], str]:
    """The arguments up to the call's closing bracket, and the text after it."""
    pieces = []
    depth = 0
    start = 0
    for match in _PIECE.finditer(text):
        if depth == 0 and match[0] in (",", ")"):
            pieces.append(text[start : match.start()])
            start = match.end()
            if match[0] == ")":
                return [piece for piece in pieces if piece.strip()], text[start:]
        elif match[0] in ("(", "[", "{"):
            depth += 1
        elif match[0] in (")", "]", "}"):
            depth -= 1
    raise BadRecord("unreadable_arguments", "a call is not closed")
