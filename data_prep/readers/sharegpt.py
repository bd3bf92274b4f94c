"""The `from` and `value` family: ShareGPT function calling, Hermes and ToolACE."""

import re
from collections.abc import Iterator
from dataclasses import replace

from tooltune.data_prep.ledger import BadRecord
from tooltune.data_prep.literals import DECODER, check_value, loose
from tooltune.data_prep.readers.common import flattened, json_values, read_call, read_list, read_tools
from tooltune.data_prep.readers.openai import read_message
from tooltune.files import dumps
from tooltune.trace import Call, Json, Tool, Trace, Turn

TOOLACE_MARK = "list of functions in JSON format that you can invoke"
_HERMES_TOOLS = re.compile(r"<tools>(?:\s|\\n)*([\[{].*?)(?:\s|\\n)*</tools>", re.DOTALL)
_THINKING = re.compile(r"\s*<(think|scratch_pad)>(.*?)</\1>\s*", re.DOTALL)
_PADDING = re.compile(r"^(?:\s|\\n)+|(?:\s|\\n)+$")
_PIECE = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[()\[\]{},]""", re.DOTALL)


def conversation(row: Json, repairs: set[str]) -> list[Json]:
    """The row's turns under OpenAI's key names."""
    turns = read_list(row["conversations"], repairs, "malformed_record")
    system = [{"role": "system", "content": row["system"]}] if row.get("system") else []
    return system + [{"role": turn.get("from"), "content": turn.get("value"), **turn} for turn in turns]


def read_sharegpt(row: Json, repairs: set[str]) -> Trace:
    turns = tuple(read_message(message, repairs) for message in conversation(row, repairs))
    return Trace("", read_tools(row.get("tools") or row.get("functions"), repairs), turns)


def read_hermes(row: Json, repairs: set[str]) -> Trace:
    trace = read_sharegpt(row, repairs)
    tools, turns = trace.tools, []
    for turn in trace.turns:
        if turn.role == "system" and (listed := _HERMES_TOOLS.search(turn.content)):
            tools = tools or _hermes_tools(listed[1], repairs)
            repairs.add("boilerplate_removed")
        elif turn.role == "assistant":
            turns.append(_hermes_reply(turn, repairs))
        elif turn.role == "tool" or turn.content.lstrip().startswith("<tool_response>"):
            results = re.findall(r"<tool_response>(.*?)</tool_response>", turn.content, re.DOTALL) or [turn.content]
            turns += [Turn("tool", result.strip()) for result in results]
        else:
            turns.append(turn)
    return Trace("", tools, tuple(turns))


def _hermes_tools(text: str, repairs: set[str]) -> tuple[Tool, ...]:
    try:
        return read_tools(flattened(json_values(text)), repairs)
    except ValueError:
        return read_tools(text, repairs)


def _hermes_reply(turn: Turn, repairs: set[str]) -> Turn:
    thinking = _THINKING.match(turn.content)
    words, opened, rest = turn.content[thinking.end() if thinking else 0 :].partition("<tool_call>")
    calls = list(turn.calls)
    while opened:
        rest = _PADDING.sub("", rest)
        try:  # As JSON first, since a string may quote the closing tag.
            value, end = DECODER.raw_decode(rest)
        except ValueError:
            end = len(rest.partition("</tool_call>")[0])
            value = loose(_PADDING.sub("", rest[:end]), repairs, "unreadable_arguments")
        calls.append(read_call(check_value(value), repairs))
        more, opened, rest = rest[end:].partition("<tool_call>")
        words += _PADDING.sub("", more.replace("</tool_call>", "", 1))
    return replace(
        turn, content=words.strip(), calls=tuple(calls), thought=thinking[2].strip() if thinking else turn.thought
    )


def read_toolace(row: Json, repairs: set[str]) -> Trace:
    system, *rest = read_sharegpt(row, repairs).turns
    listed = system.content.partition(TOOLACE_MARK)[2].lstrip(":. \r\n")
    tools = read_tools(flattened(json_values(listed)), repairs)
    repairs.add("boilerplate_removed")
    turns: list[Turn] = []
    for turn in rest:
        if turn.role == "assistant" and re.match(r"\s*\[[^\[\]\n]+\(", turn.content):
            turns.append(replace(turn, content="", calls=tuple(_bracket_calls(turn.content, tools, repairs))))
        elif turn.role == "tool" and turn.content.lstrip().startswith("[{"):
            results = loose(turn.content, repairs, "malformed_record")
            turns += [Turn("tool", dumps(result.get("results", result))) for result in results]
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
        yield read_call({"name": name, "arguments": arguments}, repairs)
        rest = rest.lstrip(", \n")


def _until_closed(text: str) -> tuple[list[str], str]:
    pieces, depth, start = [], 0, 0
    for match in _PIECE.finditer(text):
        if depth == 0 and match[0] in (",", ")"):
            pieces.append(text[start : match.start()])
            start = match.end()
            if match[0] == ")":
                return [piece for piece in pieces if piece.strip()], text[start:]
        depth += (match[0] in ("(", "[", "{")) - (match[0] in (")", "]", "}"))
    raise BadRecord("unreadable_arguments", "a call is not closed")
