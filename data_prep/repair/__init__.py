"""Checks each target step against its tools, after repairs that need no guess."""

import re
from dataclasses import replace

from tooltune.data_prep.ledger import Draft, Ledger
from tooltune.data_prep.repair.fitting import fit
from tooltune.data_prep.repair.notations import is_call_as_text
from tooltune.messages.faults import BadRecord, wrong_shapes_refused
from tooltune.schema import make_tool, violation
from tooltune.trace import Call, Tool, Turn


def repair(draft: Draft, ledger: Ledger) -> None:
    """A step that fails stays as history, and is no longer a target."""
    tools = {tool.name: tool for tool in draft.trace.tools}
    turns = list(draft.trace.turns)
    refused = {}
    for index in draft.trace.targets:
        # A copy, since a step that fails must widen no tool.
        widened = dict(tools)
        repairs: set[str] = set()
        try:
            turns[index] = repaired_turn(turns[index], widened, repairs)
        except BadRecord as bad:
            refused[index] = bad.dropped
            continue
        tools = widened
        draft.records[index].repairs |= repairs
    draft.trace = replace(draft.trace, tools=tuple(tools.values()), turns=tuple(turns))
    ledger.refuse(draft, refused)


def repaired_turn(turn: Turn, tools: dict[str, Tool], repairs: set[str]) -> Turn:
    """Raises `BadRecord` if the step must not be trained on. A tool that had to be widened is replaced in `tools`."""
    if is_call_as_text(turn, tools):
        raise BadRecord("call_as_text", f"the reply holds an unparsed call: {turn.content or turn.thought!r:.80}")
    calls = tuple(_repaired_call(call, tools, repairs) for call in turn.calls)
    return replace(turn, calls=calls) if repairs else turn


def _repaired_call(call: Call, tools: dict[str, Tool], repairs: set[str]) -> Call:
    tool = tools.get(call.name) or _by_suffix(call.name, tools, repairs)
    try:
        with wrong_shapes_refused():
            arguments, schema = fit(call.arguments, tool.schema, repairs)
    except BadRecord as bad:
        raise BadRecord("invalid_schema", f"{tool.name}: {bad.dropped.detail}") from bad
    if problem := violation(schema, arguments):
        reason, detail = problem
        raise BadRecord(reason, f"{tool.name}: {detail}")
    if schema is not tool.schema:
        tools[tool.name] = make_tool(tool.name, tool.description, schema)
    return Call(tool.name, arguments)


def _by_suffix(name: str, tools: dict[str, Tool], repairs: set[str]) -> Tool:
    longer = [tool for tool in tools.values() if name and re.search(rf"[\W_]{re.escape(name)}$", tool.name)]
    if len(longer) != 1:
        raise BadRecord("unknown_tool", f"{name!r:.80} is not offered")
    repairs.add("name_from_suffix")
    return longer[0]
