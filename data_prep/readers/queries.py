"""Rows of one query and its calls: xLAM and Seal-Tools."""

import re
from collections.abc import Mapping

from tooltune.data_prep.readers.bodies import read_system
from tooltune.data_prep.readers.common import call_of, calls_of, system_turns
from tooltune.messages.faults import BadRecord
from tooltune.messages.keys import refuse_unknown
from tooltune.messages.literals import read_list
from tooltune.messages.parts import read_text
from tooltune.messages.tools import read_tools
from tooltune.trace import Call, Json, Trace, Turn
from tooltune.utils.files import dumps


def read_xlam(row: Json, repairs: set[str]) -> Trace:
    if row["answers"] in (None, ""):
        raise BadRecord("no_target", "answers is empty; write [] where no tool fits")
    query = Turn("user", read_text(row["query"]))
    step = Turn("assistant", calls=calls_of(row["answers"], repairs))
    return Trace("", read_tools(row["tools"], repairs), (*system_turns(read_system(row)), query, step))


def read_seal(row: Json, repairs: set[str], catalogue: Mapping[str, Json]) -> Trace:
    """A call that uses an earlier result starts a new step. The results are the row's own placeholders."""
    calling = read_list(row["calling"], repairs, "invalid_call")
    names = list(dict.fromkeys(entry["api"] for entry in calling))
    if missing := [name for name in names if name not in catalogue]:
        raise BadRecord("tool_not_defined", f"{missing[0]} is not defined; put Seal-Tools' tool.jsonl beside this file")
    turns = [*system_turns(read_system(row)), Turn("user", read_text(row["query"]))]
    calls: list[Call] = []
    results: list[Json] = []
    for entry in calling:
        refuse_unknown(entry, {"api", "parameters", "responses"}, "a call")
        call = call_of({"name": entry["api"], "arguments": entry.get("parameters")}, repairs)
        needed = set(re.findall(r"API_call_\d+", dumps(call.arguments)))
        if any(needed & set(result.values()) for result in results):
            turns.append(Turn("assistant", calls=tuple(calls)))
            turns += [Turn("tool", dumps(result)) for result in results]
            calls.clear()
            results.clear()
            repairs.add("dependent_calls_split")
        calls.append(call)
        results.append(dict(zip(catalogue[call.name].get("responses", {}), entry.get("responses", []), strict=False)))
    tools = read_tools([_seal_tool(catalogue[name]) for name in names], repairs)
    return Trace("", tools, (*turns, Turn("assistant", calls=tuple(calls))))


def _seal_tool(entry: Json) -> Json:
    parameters = {"properties": entry.get("parameters"), "required": entry.get("required") or []}
    return {"name": entry["api_name"], "description": entry.get("api_description"), "parameters": parameters}
