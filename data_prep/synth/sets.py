"""The named sets of synthetic records."""

import json
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from tooltune.data_prep.readers.toolbench import TOOLS_MARK
from tooltune.data_prep.synth import scenes
from tooltune.data_prep.synth.calculator import calculation
from tooltune.data_prep.synth.source_text import source_call
from tooltune.trace import Call, Json, Trace

# Each scene with its weight. ToolBench's shape holds one call a step, and has no way to decline.
SETS: dict[str, dict[scenes.Scene, int]] = {
    "traces": {
        scenes.one_call: 34,
        scenes.choice: 12,
        scenes.parallel: 18,
        scenes.several_tools: 10,
        scenes.no_fit: 14,
        scenes.chain: 4,
        source_call: 8,
    },
    "decisions": {
        scenes.one_call: 24,
        scenes.choice: 10,
        scenes.parallel: 34,
        scenes.several_tools: 20,
        scenes.no_fit: 12,
    },
    "toolbench": {scenes.one_call: 84, scenes.choice: 12, scenes.chain: 4},
    "python": {scenes.python_code: 1, scenes.python_literal: 1},
    "calculator": {calculation: 1},
}

_FINISH = {
    "name": "Finish",
    "description": "Give the final answer.",
    "parameters": {"type": "object", "properties": {}},
}


def traces(name: str, count: int, seed: int) -> Iterator[Trace]:
    for number in range(count):
        rng = Random(f"{name}:{seed}:{number}")
        (scene,) = rng.choices(list(SETS[name]), list(SETS[name].values()))
        yield replace(scene(rng), id=f"synth-{name}-{seed}-{number}-{scene.__name__}")


def records(name: str, count: int, seed: int) -> Iterator[Json]:
    """The set as rows of a file: traces, or ToolBench step rows."""
    for trace in traces(name, count, seed):
        yield from toolbench_rows(trace) if name == "toolbench" else [trace.to_json()]


def toolbench_rows(trace: Trace) -> Iterator[Json]:
    """One row for each step, as in ToolBench's release."""
    functions = [tool.to_json()["function"] for tool in trace.tools] + [_FINISH]
    turns = [{"from": "system", "value": f"Use the functions to do the task.\n{TOOLS_MARK}{functions!r}"}]
    for turn in trace.turns:
        if turn.role != "assistant":
            user = turn.role == "user"
            turns.append(
                {
                    "from": "user" if user else "function",
                    "value": f"\n{turn.content}\nBegin!\n" if user else turn.content,
                }
            )
            continue
        (call,) = turn.calls or [Call("Finish", {"return_type": "give_answer", "final_answer": turn.content})]
        step = f"\nThought: {turn.thought}\nAction: {call.name}\nAction Input: {json.dumps(call.arguments, indent=2)}"
        turns.append({"from": "assistant", "value": step})
        yield {"id": f"Step {len(turns) - 1}: {trace.query}", "conversations": list(turns)}
