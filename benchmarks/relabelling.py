"""Corrupts a fifth of some right logs, and counts how many `relabel` finds, and how many of the others it changes.

python -m benchmarks.relabelling LOGS [--tools FILE] [--output FILE] --teacher MODEL [any other flag of the teacher]

Half of the corrupted logs get a wrong value in one call, and half a wrong tool. Both come from other calls in the logs,
so they look real and pass the schema. Repeat the command to go on after a stop.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from benchmarks.common import report
from tooltune.cli.main import main as run_command
from tooltune.data_prep.pipeline import tasks_at
from tooltune.datagen.outputs import beside
from tooltune.schema import violation
from tooltune.trace import Call, Json, Trace, Turn, to_messages
from tooltune.utils.files import read_journal, write_jsonl

SHARE = 0.2


@dataclass(frozen=True)
class Corruption:
    """One call of a log that was made wrong. `right` is the step as it was."""

    kind: str
    place: int
    right: Turn


def wrong_values(call: Call, others: Sequence[Call]) -> Iterator[Call]:
    for other in others:
        for name in call.arguments:
            if other.name == call.name and other.arguments.get(name, call.arguments[name]) != call.arguments[name]:
                yield Call(call.name, call.arguments | {name: other.arguments[name]})


def wrong_tools(call: Call, others: Sequence[Call]) -> Iterator[Call]:
    """Only those that take the same values, since a value from elsewhere would give the fault away."""
    for other in others:
        if other.name != call.name and other.arguments.keys() <= call.arguments.keys():
            yield Call(other.name, {name: call.arguments[name] for name in other.arguments})


KINDS = {"wrong value": wrong_values, "wrong tool": wrong_tools}


def corrupt(logs: Sequence[Trace], rng: Random) -> tuple[list[Trace], dict[str, Corruption]]:
    """All the logs, and by a log's id, what was done to it."""
    every_call = [call for log in logs for turn in log.turns for call in turn.calls]
    noisy = {log.id: log for log in logs}
    done: dict[str, Corruption] = {}
    for kind, alter in KINDS.items():
        wanted = len(done) + round(SHARE * len(logs) / len(KINDS))
        for log in rng.sample(logs, len(logs)):
            schemas = {tool.name: tool.parameters for tool in log.tools}
            choices = [
                (place, wrong)
                for place in log.targets
                for call in log.turns[place].calls[:1]
                for wrong in alter(call, every_call)
                if wrong.name in schemas and not violation(schemas[wrong.name], wrong.arguments)
            ]
            if choices and log.id not in done and len(done) < wanted:
                place, wrong = rng.choice(choices)
                turns = list(log.turns)
                turns[place] = replace(turns[place], calls=(wrong, *turns[place].calls[1:]))
                noisy[log.id] = replace(log, turns=tuple(turns))
                done[log.id] = Corruption(kind, place, log.turns[place])
    return list(noisy.values()), done


def outcomes(logs: Sequence[Trace], corrupted: dict[str, Corruption], changes: Sequence[Json]) -> Json:
    """`changes` are the rows of the rejects file. A right log counts as changed if any of its steps is."""
    by_step = {(row["id"], row["turn"]): row for row in changes}
    changed = {row["id"] for row in changes}
    counts: dict[str, Counter[str]] = {name: Counter() for name in (*KINDS, "right")}
    for log in logs:
        if done := corrupted.get(log.id):
            counts[done.kind][_outcome(by_step.get((log.id, done.place)), done.right)] += 1
        else:
            counts["right"]["changed" if log.id in changed else "kept"] += 1
    return {name: dict(sorted(each.items())) for name, each in counts.items()}


def _outcome(change: Json | None, right: Turn) -> str:
    if change is None:
        return "missed"
    if change["mended"] is None:
        return "dropped"
    as_it_was = change["mended"].get("tool_calls") == to_messages([right])[0]["tool_calls"]
    return "mended as it was" if as_it_was else "mended otherwise"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("logs")
    parser.add_argument("--tools")
    parser.add_argument("--seed", type=int, default=0, help="for the corruption")
    parser.add_argument("--folder", type=Path, default=Path("runs/relabelling"))
    parser.add_argument("--output", type=Path)
    arguments, teacher = parser.parse_known_args()
    logs = [replace(log, id=str(number)) for number, log in enumerate(tasks_at(arguments.logs, arguments.tools))]
    noisy, corrupted = corrupt(logs, Random(arguments.seed))
    source, checked = arguments.folder / "noisy.jsonl", arguments.folder / "checked.jsonl"
    arguments.folder.mkdir(parents=True, exist_ok=True)
    write_jsonl(source, map(Trace.to_json, noisy))
    if code := run_command(["relabel", str(source), "-o", str(checked), *teacher]):
        raise SystemExit(code)
    report(outcomes(logs, corrupted, read_journal(beside(checked, ".rejects.jsonl"))), arguments.output)


if __name__ == "__main__":
    main()
