"""The user's held-out traces as a benchmark. Each target step is an item, with the true history before it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tooltune.envs.items import OWN_TRACES, Benchmark, Item, fixed_sample
from tooltune.envs.verdicts import Verdict, unusable
from tooltune.trace import Call, Json, Reply, Tool, Trace


def benchmark(traces: Sequence[Trace], limit: int | None) -> Benchmark:
    """At most `limit` of the traces' steps, as a fixed sample."""
    items = [_item(number, trace, turn) for number, trace in enumerate(traces) for turn in trace.targets]
    sample = fixed_sample(items, limit)
    return Benchmark(OWN_TRACES, "held-out", sample, judge, sampled=len(sample) < len(items))


def _item(number: int, trace: Trace, turn: int) -> Item:
    expected = [call.to_json() for call in trace.turns[turn].calls]
    tells_of_result = not expected and trace.turns[turn].has_words and trace.turns[turn - 1].role == "tool"
    return Item(f"{number}:{trace.id}#{turn}", "own", trace.tools, trace.turns[:turn], expected, [], tells_of_result)


def judge(item: Item, reply: Reply) -> Verdict:
    """Right if the reply makes exactly the trace's calls, in any order. Words are not compared."""
    tools = {tool.name: tool for tool in item.tools}
    wanted = [Call(**call) for call in item.expected]
    made = list(reply.calls or ())
    broken = unusable(reply)
    error = broken or _error(made, wanted, tools)
    if error is None and item.needs_words and not reply.has_words:
        error = "no answer"
    same_tools = sorted(call.name for call in made) == sorted(call.name for call in wanted)
    measures = {
        "tool_name_accuracy": 0.0 if broken else float(same_tools),
        "argument_f1": 0.0 if broken else _argument_f1(made, wanted, tools, if_none=float(same_tools)),
    }
    return Verdict(item.id, item.category, error is None, error is None, error, measures)


def _without_defaults(call: Call, tools: Mapping[str, Tool]) -> Call:
    """To give an argument its schema's default is the same as to leave it out."""
    defaults = tools[call.name].defaults if call.name in tools else {}
    alike = {
        key for key in call.arguments.keys() & defaults if value_key(call.arguments[key]) == value_key(defaults[key])
    }
    return Call(call.name, {key: value for key, value in call.arguments.items() if key not in alike})


def value_key(value: Any) -> object:
    """Equal for equal JSON: 3 is 3.0, and true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, value_key(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(value_key, value))
    return isinstance(value, bool), value


def _arguments(calls: Sequence[Call], tools: Mapping[str, Tool]) -> Counter[object]:
    bare = (_without_defaults(call, tools) for call in calls)
    return Counter((call.name, key, value_key(value)) for call in bare for key, value in call.arguments.items())


def _argument_f1(made: list[Call], wanted: list[Call], tools: Mapping[str, Tool], if_none: float) -> float:
    given = _arguments(made, tools)
    right = _arguments(wanted, tools)
    if not given and not right:
        return if_none
    return 2 * (given & right).total() / (given + right).total()


def _error(made: list[Call], wanted: list[Call], tools: Mapping[str, Tool]) -> str | None:
    if wanted and not made:
        return "no call"
    if made and not wanted:
        return "needless call"
    if len(made) != len(wanted):
        return "wrong number of calls"
    left = list(made)
    missed = []
    for call in wanted:
        keys = [value_key(_without_defaults(each, tools).to_json()) for each in left]
        if (key := value_key(_without_defaults(call, tools).to_json())) in keys:
            del left[keys.index(key)]
        else:
            missed.append(call)
    if not missed:
        return None
    nearest = next((call for call in left if call.name == missed[0].name), None)
    if nearest is None:
        return "wrong tool"
    # An argument that both calls name is neither missing nor unknown, even if one of them gives its default.
    in_both = nearest.arguments.keys() & missed[0].arguments.keys()
    given, right = (
        _without_defaults(call, tools).arguments | {key: call.arguments[key] for key in in_both}
        for call in (nearest, missed[0])
    )
    return argument_error(given, right)


def argument_error(given: Json, right: Json) -> str:
    """The kind of error in arguments that are known to differ."""
    if right.keys() - given.keys():
        return "missing argument"
    if given.keys() - right.keys():
        return "unknown argument"
    differing = next((key for key in right if value_key(given[key]) != value_key(right[key])), None)
    if differing is None:  # It is the reference's value, where the real tools gave another to pass on.
        return "wrong value"
    types = {type(given[differing]), type(right[differing])}
    if types <= {int, float}:
        return "wrong number"
    return "wrong type" if len(types) > 1 else "wrong value"
