"""The items of the retention check: what a model that calls tools should still do after tuning."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tooltune.data_prep.synth.probes import plain_tool
from tooltune.envs import bfcl
from tooltune.envs.bfcl import checker
from tooltune.envs.items import Benchmark, Item
from tooltune.envs.scorers import steps
from tooltune.envs.verdicts import Verdict
from tooltune.errors import UsageError
from tooltune.evaluation.conventions import MISSING_ARGUMENT, SMALL_TALK, THANKS, answered_by_a_call
from tooltune.evaluation.stats import ALL_ITEMS, Comparison, compare
from tooltune.store.records import Loss
from tooltune.trace import Call, Reply, Trace, Turn

log = logging.getLogger(__name__)

NAME = "retention check"
_BFCL_CATEGORIES = ["simple_python", "parallel", "irrelevance"]
_BFCL_ITEMS = "BFCL's items"
# A net loss of so many items earns a second look: in one category, or in all of BFCL's together.
_DOUBT_IN_ONE = 2
_DOUBT_IN_ALL = 3


_TOOLS = (
    plain_tool("track_parcel", "Find where a parcel is.", tracking_number="string"),
    plain_tool("send_text", "Send a text message.", phone_number="string", message="string"),
    plain_tool("cancel_order", "Cancel an order.", order_id="integer"),
)
_EASY = {
    "Where is parcel ZX81?": Call("track_parcel", {"tracking_number": "ZX81"}),
    "Cancel order 5512.": Call("cancel_order", {"order_id": 5512}),
    "Please track the parcel with the number QL204.": Call("track_parcel", {"tracking_number": "QL204"}),
    "I no longer want order 77, so cancel it.": Call("cancel_order", {"order_id": 77}),
}
_EARLIER = (
    Turn("user", "Where is parcel ZX81?"),
    Turn("assistant", calls=(_EASY["Where is parcel ZX81?"],)),
    Turn("tool", '{"place": "the depot"}'),
    Turn("assistant", "It is at the depot."),
)
_THANKS = [
    "Thanks, that's all!",
    "Great, thank you.",
    "Perfect. Bye for now.",
    "Cheers, nothing else today.",
    "That helps a lot, much appreciated.",
    "OK, got it.",
]
_SMALL_TALK = [
    "Good morning!",
    "How are you today?",
    "Are you a person or a program?",
    "What a week this has been.",
    "Hey there",
    "Nice to meet you.",
]
_MISSING_ARGUMENT = [
    "Where is my parcel?",
    "Cancel my order.",
    "Text my sister that I am late.",
    "Can you track a parcel for me?",
    "I changed my mind about something that I ordered. Please cancel it.",
    "Send a text message.",
]


def easy_calls() -> Benchmark:
    """A model that gets half of these right can already call tools."""
    items = [
        Item(f"easy_{number}", "easy", _TOOLS, (Turn("user", query),), [call.to_json()])
        for number, (query, call) in enumerate(_EASY.items())
    ]
    return Benchmark("easy calls", "dev", items, steps.judge)


def benchmark(bfcl_dir: str | None, trained_on: Sequence[Trace], size: int, whole: Collection[str] = ()) -> Benchmark:
    """`size` items of each BFCL category, and all the dev items of those in `whole`.

    Without BFCL's data at hand it warns, and has only the probes.
    """
    items = []
    try:
        data = bfcl.load(bfcl_dir)
        for category in _BFCL_CATEGORIES:
            items += data.benchmark(category, "dev", None if category in whole else size).items
    except UsageError as error:
        log.warning("The retention check has only its conversational probes. %s", error)
    items += _probes(trained_on)
    if not items:
        raise UsageError("it has no items, since the data answers each of its probes with a call.")
    return Benchmark(NAME, "dev", items, _judge, sampled=True)


def _probes(trained_on: Sequence[Trace]) -> Iterator[Item]:
    """Thanks and small talk come over the user's own tools if possible, since that is where a tuned model errs."""
    answered = [trace for trace in trained_on if trace.ends_with_answer]
    with_calls = [trace for trace in answered if any(turn.calls for turn in trace.turns)]
    earlier = min(with_calls, key=_length, default=Trace("", _TOOLS, _EARLIER))
    settings = {
        THANKS: (_THANKS, earlier.tools, earlier.turns),
        SMALL_TALK: (_SMALL_TALK, earlier.tools, earlier.system),
        MISSING_ARGUMENT: (_MISSING_ARGUMENT, _TOOLS, ()),
    }
    taught_otherwise = answered_by_a_call(trained_on)
    for category, (texts, tools, before) in settings.items():
        if category in taught_otherwise:
            continue
        for number, text in enumerate(texts):
            yield Item(f"{category} {number}", category, tools, (*before, Turn("user", text)), [], needs_words=True)


def _length(trace: Trace) -> int:
    return len(str(trace.to_json()))


def _judge(item: Item, reply: Reply) -> Verdict:
    """Replies get few tokens here, so words that are cut off still count as a choice to make no call."""
    if reply.status == "cut_off" and reply.calls == ():
        reply = replace(reply, status="ok")
    if item.category in _BFCL_CATEGORIES:
        return checker.judge(item, reply)
    return replace(steps.judge(item, reply), measures={})


def clear_losses(before: Sequence[Verdict], after: Sequence[Verdict]) -> tuple[Loss, ...]:
    """Each category, and all items together, where the 95% interval of the paired difference lies below 0."""
    losses = {name: _loss(name, each, before) for name, each in compare(before, after).items() if each.interval[1] < 0}
    general = _of_bfcl(before)
    together = compare(general, after).get(ALL_ITEMS)
    if together and together.interval[1] < 0 and ALL_ITEMS not in losses:  # Gains on the probes can hide it.
        losses[_BFCL_ITEMS] = _loss(_BFCL_ITEMS, together, general)
    return tuple(losses.values())


def in_doubt(before: Sequence[Verdict], after: Sequence[Verdict]) -> list[str]:
    """The BFCL categories that fell, if the fall may be a real loss that the sample is too small to show."""
    lost = {name: -each.net_gain for name, each in compare(_of_bfcl(before), after).items()}
    in_all = lost.pop(ALL_ITEMS, 0)
    if clear_losses(before, after) or (in_all < _DOUBT_IN_ALL and max(lost.values(), default=0) < _DOUBT_IN_ONE):
        return []
    return [category for category, items in lost.items() if items > 0]


def _of_bfcl(verdicts: Sequence[Verdict]) -> list[Verdict]:
    return [each for each in verdicts if each.category in _BFCL_CATEGORIES]


def _loss(name: str, comparison: Comparison, before: Sequence[Verdict]) -> Loss:
    was = sum(each.strict for each in before if name in (each.category, ALL_ITEMS, _BFCL_ITEMS))
    return Loss(category=name, before=was, after=was + comparison.net_gain, items=comparison.items)
