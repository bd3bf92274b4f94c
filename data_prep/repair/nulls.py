"""Puts back the null arguments of a row that stood in a table, where the schema shows that they were real."""

from collections.abc import Collection
from dataclasses import replace

from tooltune.data_prep.ledger import Ledger
from tooltune.trace import Call, Tool, Trace


def with_nulls(trace: Trace, removed: Collection[str], ledger: Ledger) -> Trace:
    """A struct column holds null both for a null and for an argument that was left out.

    One that the tool requires cannot have been left out. An optional one is noted as unsure.
    """
    tools = {tool.name: tool for tool in trace.tools}

    def restored(call: Call) -> Call:
        tool = tools.get(call.name) or Tool(call.name)
        missing = [name for name in tool.parameters["properties"] if name in removed and name not in call.arguments]
        required = [name for name in missing if name in tool.parameters.get("required", ())]
        ledger.unsure_nulls.update(f"{call.name}.{name}" for name in missing if name not in required)
        return Call(call.name, call.arguments | dict.fromkeys(required))

    turns = (replace(turn, calls=tuple(map(restored, turn.calls))) for turn in trace.turns)
    return replace(trace, turns=tuple(turns))
