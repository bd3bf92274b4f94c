"""ToolBench: released step rows, and the raw answer files of ToolBench and StableToolBench."""

import json
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from tooltune.data_prep.readers import boilerplate
from tooltune.data_prep.readers.common import call_of, system_turns
from tooltune.messages.chat import Message, read_message, read_role
from tooltune.messages.faults import BadRecord
from tooltune.messages.literals import DECODER, check_value, loose, python_literal
from tooltune.messages.parts import read_result
from tooltune.messages.tools import read_tools
from tooltune.messages.turns import assistant_turn
from tooltune.trace import Json, Tool, Turn

TOOLS_MARK = "Specifically, you have access to the following APIs: "
RETRY_MARK = "This is not the first time you try this task"

_DESCRIPTION = re.compile(
    r'This is the subfunction for tool "(.*?)", you can use this tool\.\s*(?:The description of this '
    r'function is: "(.*)")?',
    re.DOTALL,
)
_STRING = re.compile(r"""('[^'\\]*+(?:\\.[^'\\]*+)*+'|"[^"\\]*+(?:\\.[^"\\]*+)*+")""")
_ACTION = re.compile(r"(?:^|\n)Action:[ \t]*([^\n]*)\s*\nAction Input:")


@dataclass(frozen=True)
class Setting:
    """What all steps of a task share. `system` is the system prompt less the boilerplate, and nearly always empty."""

    tools: tuple[Tool, ...]
    system: tuple[Turn, ...]
    repairs: frozenset[str]


@lru_cache(maxsize=512)
def setting_in_system(system: str) -> Setting:
    """A step row's system prompt ends with the tools as a Python repr."""
    overview, _, listed = system.partition(TOOLS_MARK)
    try:
        functions = check_value(DECODER.decode(_as_json(listed)))
    except (ValueError, SyntaxError):
        functions = loose(listed, set(), "invalid_tools")
    return read_setting(functions, overview)


def _as_json(text: str) -> str:
    """The repr as JSON. With `ast.literal_eval` instead, converting the whole set takes half as long again."""
    pieces = _STRING.split(text)
    between = "\0".join(pieces[::2]).replace("True", "true").replace("False", "false").replace("None", "null")
    pieces[::2] = between.split("\0")
    pieces[1::2] = [
        json.dumps(python_literal(each)) if "\\" in each else '"' + each[1:-1].replace('"', '\\"') + '"'
        for each in pieces[1::2]
    ]
    return "".join(pieces)


def read_setting(functions: list[Json], overview: str) -> Setting:
    """`overview` is the system prompt up to the tool list."""
    repairs: set[str] = set()
    specs = [_without_boilerplate(entry.get("function", entry), overview) for entry in functions]
    # These schemas are ToolBench's own making, so no runtime will ever be sent them as written.
    tools = read_tools([spec for spec in specs if spec["name"] != "Finish"], repairs, as_written=False)
    system = boilerplate.without(boilerplate.TOOLBENCH, repairs, overview)
    return Setting(tools, system_turns(system), frozenset(repairs))


def _without_boilerplate(spec: Json, overview: str) -> Json:
    description = spec.get("description") or ""
    if match := _DESCRIPTION.fullmatch(description):
        # A function with no description of its own takes that of its API.
        api = None if match[2] else re.search(rf"^\d+\.{re.escape(match[1])}: (.*)", overview, re.M)
        description = match[2] or (api[1] if api else "")
    parameters = spec.get("parameters") or {}
    properties = {name: _parameter(schema) for name, schema in (parameters.get("properties") or {}).items()}
    return {
        "name": spec["name"],
        "description": description.strip(),
        "parameters": {**parameters, "properties": properties},
    }


def _parameter(schema: Json) -> Json:
    schema = dict(schema)
    if (example := schema.pop("example_value", "")) != "":
        schema["examples"] = [example]
    return schema


def read_step(messages: list[Json], keep_retries: bool, repairs: set[str]) -> tuple[Turn, ...]:
    """One step with its history, without the system prompt. Only the last turn is a target."""
    turns: list[Turn] = []
    skip_result = False
    follows_retry = False
    for index, entry in enumerate(messages):
        is_last = index == len(messages) - 1
        try:
            turn = _turn_of(entry, repairs)
        except BadRecord as bad:
            if is_last or read_role(entry.get("role")) != "assistant" or bad.dropped.reason.startswith("unknown"):
                raise
            repairs.add("unreadable_history_step_removed")
            skip_result = True
            continue
        if turn.role == "assistant":
            skip_result = False
            if turns and turns[-1].role == "assistant" and not turns[-1].calls:
                earlier = turns.pop()
                turn = replace(turn, thought="\n".join(filter(None, [earlier.thought, earlier.content, turn.thought])))
            if follows_retry and turn.thought:  # It speaks of attempts that the model is no longer shown.
                repairs.add("thought_about_retry_removed")
                turn = replace(turn, thought="")
            follows_retry &= not turn.calls
            turns.append(turn if is_last else replace(turn, weight=0))
        elif turn.role == "user" and turns and turn.content.startswith(RETRY_MARK) and not keep_retries:
            repairs.add("retry_message_removed")
            follows_retry = True
        elif not (turn.role == "tool" and skip_result) and not (turn.role == "system" and index == 0):
            turns.append(turn)
    if not turns or not turns[-1].is_target:
        raise BadRecord("no_target", "the row does not end with an assistant turn")
    return tuple(turns)


def _turn_of(entry: Json, repairs: set[str]) -> Turn:
    if entry.keys() != {"role", "content"} or not isinstance(entry["content"], str):
        return _turn(read_message(entry, repairs), repairs)
    turn, made = _text_turn(entry["role"], entry["content"])
    repairs |= made
    return turn


@lru_cache(maxsize=64)
def _text_turn(role: str, text: str) -> tuple[Turn, frozenset[str]]:
    """Each row of a task repeats the turns of the row before it."""
    repairs: set[str] = set()
    turn = _turn(read_message({"role": role, "content": text}, repairs), repairs)
    return turn, frozenset(repairs)


def _turn(message: Message, repairs: set[str]) -> Turn:
    if message.role == "assistant":
        return _step(assistant_turn(message), repairs)
    if message.content.results:
        return Turn("tool", "\n".join(result.text for result in message.content.results))
    text = "\n".join(message.content.words).strip()
    return Turn("system", text) if message.role == "system" else Turn("user", text.removesuffix("Begin!").strip())


def _step(turn: Turn, repairs: set[str]) -> Turn:
    if turn.calls:
        turn = replace(turn, content="", thought=turn.content.strip() or turn.thought)
    elif turn.content.lstrip().startswith(("Thought:", "Action:")):
        turn = _react(turn, repairs)
    if not (finish := [call.arguments for call in turn.calls if call.name == "Finish"]):
        return turn
    if len(turn.calls) > 1:
        raise BadRecord("invalid_call", "Finish stands beside other calls")
    return replace(turn, content=_final_answer(finish[0]), calls=())


def _final_answer(arguments: dict[str, Any]) -> str:
    if arguments.get("return_type") == "give_up_and_restart":
        raise BadRecord("give_up")
    if not (answer := read_result(arguments.get("final_answer")).strip()):
        raise BadRecord("empty_answer", "Finish has no final_answer")
    return answer


def _react(turn: Turn, repairs: set[str]) -> Turn:
    """A thought or an argument may quote the marks, so the last pair after which the input parses is taken."""
    text = turn.content
    failure = None
    for match in reversed(list(_ACTION.finditer(text))[-8:]):
        try:
            call = call_of({"name": match[1].strip(), "arguments": text[match.end() :]}, repairs)
        except BadRecord as bad:
            failure = failure or bad
            continue
        thought = text[: match.start()].strip().removeprefix("Thought:").strip()
        return Turn("assistant", calls=(call,), thought=thought, weight=turn.weight)
    raise failure or BadRecord("invalid_call", "no Action and Action Input")


def raw_steps(answer: Json) -> list[list[Json]]:
    """A raw file's steps. A message of words alone belongs to the call after it, as its thought."""
    steps = answer.get("train_messages") or []
    if not answer.get("valid_data", True) or not steps:
        raise BadRecord("marked_invalid", "valid_data is false: the search found no answer")
    calling = [step for step in steps[:-1] if step[-1].get("function_call") or step[-1].get("tool_calls")]
    return [*calling, steps[-1]]
