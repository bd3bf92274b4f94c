"""Corrupts a fifth of some logs, and counts what `relabel` catches and what it harms.

python -m benchmarks.relabel LOGS FOLDER [--output FILE] -- --teacher MODEL --endpoint URL

Half of the corrupted logs get another log's value in one call, and half another tool that takes the same arguments.
Their results and answers stay as they were.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from benchmarks.common import report
from tooltune.cli.main import main as tooltune
from tooltune.data_prep.pipeline import traces_at
from tooltune.schema import violation
from tooltune.trace import Call, Trace
from tooltune.utils.files import read_journal, write_jsonl


def wrong_values(call: Call, trace: Trace, traces: Sequence[Trace]) -> Iterator[Call]:
    for other in (each for log in traces for turn in log.turns for each in turn.calls):
        for name in call.arguments:
            if other.arguments.get(name) not in (None, call.arguments[name]):
                yield Call(call.name, call.arguments | {name: other.arguments[name]})


def wrong_tools(call: Call, trace: Trace, traces: Sequence[Trace]) -> Iterator[Call]:
    for tool in trace.tools:
        if tool.name != call.name and not violation(tool.parameters, call.arguments):
            yield Call(tool.name, call.arguments)


def corrupt(traces: list[Trace]) -> dict[str, tuple[str, int]]:
    """Changes the list. Returns the kind and the turn of each corruption, by its log's id."""
    rng, clean = Random(0), list(traces)
    made: dict[str, tuple[str, int]] = {}
    for number in rng.sample(range(len(traces)), len(traces)):
        trace, kind = traces[number], (wrong_values, wrong_tools)[len(made) % 2]
        steps = [(place, turn) for place, turn in enumerate(trace.turns) if turn.calls]
        choices = [(place, turn, call) for place, turn in steps for call in kind(turn.calls[0], trace, clean)]
        if choices and len(made) < len(traces) // 5:
            place, turn, call = rng.choice(choices)
            wrong = replace(turn, calls=(call, *turn.calls[1:]))
            traces[number] = replace(trace, turns=(*trace.turns[:place], wrong, *trace.turns[place + 1 :]))
            made[trace.id] = kind.__name__, place
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output", type=Path)
    parser.add_argument("flags", nargs="+", help="passed to relabel")
    arguments = parser.parse_args()
    traces = list(traces_at(arguments.logs, None))
    made = corrupt(traces)
    noisy, checked = arguments.folder / "noisy.jsonl", arguments.folder / "checked.jsonl"
    write_jsonl(noisy, map(Trace.to_json, traces))
    if code := tooltune(["relabel", str(noisy), "-o", str(checked), *arguments.flags]):
        raise SystemExit(code)
    changes = {(row["id"], row["turn"]): row for row in read_journal(checked.with_suffix(".rejects.jsonl"))}
    counts: dict[str, Counter[str]] = {}
    for log, (kind, place) in made.items():
        change = changes.get((log, place))
        outcome = "missed" if change is None else "mended" if change["mended"] else "dropped"
        counts.setdefault(kind, Counter())[outcome] += 1
    changed = {log for log, _ in changes}
    counts["clean"] = Counter("harmed" if each.id in changed else "kept" for each in traces if each.id not in made)
    report({name: dict(each) for name, each in counts.items()}, arguments.output)


if __name__ == "__main__":
    main()
