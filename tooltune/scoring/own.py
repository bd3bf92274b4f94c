"""The user's held-out traces as a benchmark. Each target step is an item, with the true history before it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tooltune.scoring.items import Benchmark, Item, Verdict, fixed_sample, unusable
from tooltune.trace import Call, Reply, Trace

NAME = "own traces"


def benchmark(traces: Sequence[Trace], limit: int | None) -> Benchmark:
    items = [
        Item(
            f"{number}:{trace.id}#{turn}",
            "own",
            trace.tools,
            trace.turns[:turn],
            [call.to_json() for call in trace.turns[turn].calls],
        )
        for number, trace in enumerate(traces)
        for turn in trace.targets
    ]
    sample = fixed_sample(items, limit)
    return Benchmark(NAME, "held-out", sample, judge, len(sample) < len(items))


def _key(value: Any) -> object:
    """Equal for equal JSON: 3 is 3.0, and true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, _key(item)) for key, item in value.items())
    return tuple(map(_key, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def _arguments(calls: Sequence[Call]) -> Counter[object]:
    return Counter((call.name, key, _key(value)) for call in calls for key, value in call.arguments.items())


def judge(item: Item, reply: Reply) -> Verdict:
    wanted, made = [Call(**call) for call in item.expected], list(reply.calls or ())
    broken = unusable(reply)
    error = broken or _error(made, wanted)
    named = sorted(call.name for call in made) == sorted(call.name for call in wanted)
    ours, theirs = _arguments(made), _arguments(wanted)
    overlap = 2 * (ours & theirs).total() / (ours + theirs).total() if ours or theirs else float(named)
    measures = {"tool_name_accuracy": float(named and not broken), "argument_f1": 0.0 if broken else overlap}
    return Verdict(item.id, item.category, error is None, error is None, error, measures)


def _error(made: list[Call], wanted: list[Call]) -> str | None:
    if len(made) != len(wanted):
        return "no call" if not made else "wrong number of calls" if wanted else "needless call"
    left, missed = list(made), []
    for call in wanted:
        keys = [_key(each.to_json()) for each in left]
        if (key := _key(call.to_json())) in keys:
            del left[keys.index(key)]
        else:
            missed.append(call)
    if not missed:
        return None
    right = missed[0].arguments
    given = next((call.arguments for call in left if call.name == missed[0].name), None)
    if given is None:
        return "wrong tool"
    if given.keys() != right.keys():
        return "missing argument" if right.keys() - given.keys() else "unknown argument"
    types = next({type(given[key]), type(right[key])} for key in right if _key(given[key]) != _key(right[key]))
    return "wrong number" if types <= {int, float} else "wrong type" if len(types) > 1 else "wrong value"
