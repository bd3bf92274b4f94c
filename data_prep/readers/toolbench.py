"""ToolBench: released step rows, and the raw answer files of ToolBench and StableToolBench."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tooltune.data_prep.ledger import BadRecord
from tooltune.data_prep.literals import loose, python_literal
from tooltune.data_prep.readers.common import read_call, read_role, read_text, read_tools
from tooltune.data_prep.readers.openai import read_message
from tooltune.trace import Json, Tool, Turn

TOOLS_MARK = "Specifically, you have access to the following APIs: "
RETRY_MARK = "This is not the first time you try this task"

_DESCRIPTION = re.compile(
    r'This is the subfunction for tool "(.*?)", you can use this tool\.\s*(?:The description of this '
    r'function is: "(.*)")?',
    re.DOTALL,
)
_ACTION = re.compile(r"(?:^|\n)Action:[ \t]*([^\n]*)\s*\nAction Input:")


def split_system(system: str) -> tuple[str, str]:
    overview, _, listed = system.partition(TOOLS_MARK)
    return overview, listed


@lru_cache(maxsize=1024)
def tools_in_system(system: str) -> tuple[tuple[Tool, ...], frozenset[str]]:
    overview, listed = split_system(system)
    try:
        functions = python_literal(listed)
    except ValueError:
        functions = loose(listed, set(), "invalid_tools")
    repairs: set[str] = set()
    return toolbench_tools(functions, overview, repairs), frozenset(repairs)


def toolbench_tools(functions: list[Json], overview: str, repairs: set[str]) -> tuple[Tool, ...]:
    specs = [_without_boilerplate(entry.get("function", entry), overview) for entry in functions]
    repairs.add("boilerplate_removed")
    return read_tools([spec for spec in specs if spec["name"] != "Finish"], repairs)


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
    """One step with its history. Only the last turn is a target."""
    turns: list[Turn] = []
    skip_result = False
    for index, message in enumerate(messages):
        role, text = read_role(message.get("role")), read_text(message.get("content"))
        if role == "assistant":
            try:
                turn, skip_result = _assistant(message, text, repairs), False
            except BadRecord:
                if index == len(messages) - 1:
                    raise
                repairs.add("unreadable_history_step_removed")
                skip_result = True
                continue
            if turns and turns[-1].role == "assistant" and not turns[-1].calls:
                earlier = turns.pop()
                turn = replace(turn, thought="\n".join(filter(None, [earlier.thought, earlier.content, turn.thought])))
            turns.append(replace(turn, weight=int(index == len(messages) - 1)))
        elif role == "tool" and not skip_result:
            turns.append(Turn("tool", text))
        elif role == "user" and not keep_retries and turns and text.lstrip().startswith(RETRY_MARK):
            repairs.add("retry_message_removed")
        elif role == "user":
            turns.append(Turn("user", text.strip().removesuffix("Begin!").strip()))
    if not turns or not turns[-1].is_target:
        raise BadRecord("no_target", "the row does not end with an assistant turn")
    return tuple(turns)


def _assistant(message: Json, text: str, repairs: set[str]) -> Turn:
    turn = read_message(message, repairs)
    if turn.calls:
        turn = replace(turn, content="", thought=text.strip())
    elif text.lstrip().startswith(("Thought:", "Action:")):
        turn = _react(text, repairs)
    if not (finish := [call.arguments for call in turn.calls if call.name == "Finish"]):
        return turn
    if len(turn.calls) > 1:
        raise BadRecord("invalid_call", "Finish stands beside other calls")
    return replace(turn, content=_final_answer(finish[0]), calls=())


def _final_answer(arguments: dict[str, Any]) -> str:
    if arguments.get("return_type") == "give_up_and_restart":
        raise BadRecord("give_up")
    if not (answer := read_text(arguments.get("final_answer")).strip()):
        raise BadRecord("empty_answer", "Finish has no final_answer")
    return answer


def _react(text: str, repairs: set[str]) -> Turn:
    """A thought or an argument may quote the marks, so the last pair after which the input parses is taken."""
    failure = None
    for match in reversed(list(_ACTION.finditer(text))[-8:]):
        try:
            call = read_call({"name": match[1].strip(), "arguments": text[match.end() :]}, repairs)
        except BadRecord as bad:
            failure = failure or bad
            continue
        return Turn("assistant", calls=(call,), thought=text[: match.start()].strip().removeprefix("Thought:").strip())
    raise failure or BadRecord("invalid_call", "no Action and Action Input")


def raw_steps(answer: Json) -> list[list[Json]]:
    """A raw file's steps. A message of words alone belongs to the call after it, as its thought."""
    steps = answer.get("train_messages") or []
    if not answer.get("valid_data", True) or not steps:
        raise BadRecord("marked_invalid", "valid_data is false: the search found no answer")
    calling = [step for step in steps[:-1] if step[-1].get("function_call") or step[-1].get("tool_calls")]
    return [*calling, steps[-1]]
