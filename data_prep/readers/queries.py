"""Rows of one query and its calls: xLAM and Seal-Tools."""

import re
from collections.abc import Mapping

from tooltune.data_prep.ledger import BadRecord
from tooltune.data_prep.readers.common import read_call, read_calls, read_list, read_text, read_tools
from tooltune.files import dumps
from tooltune.trace import Call, Json, Trace, Turn


def read_xlam(row: Json, repairs: set[str]) -> Trace:
    if row["answers"] in (None, ""):
        raise BadRecord("no_target", "answers is empty; write [] where no tool fits")
    turns = (Turn("user", read_text(row["query"])), Turn("assistant", calls=read_calls(row["answers"], repairs)))
    return Trace("", read_tools(row["tools"], repairs), turns)


def read_seal(row: Json, repairs: set[str], catalogue: Mapping[str, Json]) -> Trace:
    """A call that uses an earlier result starts a new step. The results are the row's own placeholders."""
    calling = read_list(row["calling"], repairs, "invalid_call")
    names = list(dict.fromkeys(entry["api"] for entry in calling))
    if missing := [name for name in names if name not in catalogue]:
        raise BadRecord("tool_not_defined", f"{missing[0]} is not defined; put Seal-Tools' tool.jsonl beside this file")
    turns = [Turn("user", read_text(row["query"]))]
    calls: list[Call] = []
    results: list[Json] = []
    for entry in calling:
        call = read_call({"name": entry["api"], "arguments": entry.get("parameters")}, repairs)
        needed = set(re.findall(r"API_call_\d+", dumps(call.arguments)))
        if any(needed & set(result.values()) for result in results):
            turns += [Turn("assistant", calls=tuple(calls)), *(Turn("tool", dumps(result)) for result in results)]
            calls, results = [], []
            repairs.add("dependent_calls_split")
        calls.append(call)
        results.append(dict(zip(catalogue[call.name].get("responses", {}), entry.get("responses", []), strict=False)))
    specs = [
        {
            "name": name,
            "description": catalogue[name].get("api_description"),
            "parameters": {
                "properties": catalogue[name].get("parameters"),
                "required": catalogue[name].get("required") or [],
            },
        }
        for name in names
    ]
    return Trace("", read_tools(specs, repairs), (*turns, Turn("assistant", calls=tuple(calls))))
