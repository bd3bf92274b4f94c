"""The text of every step of a trace, from one rendering of the conversation and not one for each step.

With most templates a step's prompt is the start of a later step's, up to a fixed ending that opens the reply. A probe
learns that ending. Any template or trace that does not behave so is rendered step by step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import NamedTuple

from jinja2 import TemplateError

from tooltune.formats.base import Format
from tooltune.trace import Call, Tool, Trace, Turn

# In each batch, so many traces are also rendered step by step, in case the data does what the probe did not.
_SPOT_CHECKS = 2


class StepText(NamedTuple):
    """The prompt is the first `cut` characters of its passage, and then `ending`. `end` is the target's last token."""

    turn: int
    cut: int
    ending: str
    target: str
    end: str


class Passage(NamedTuple):
    """The prompt of one step, with that step and the earlier ones that can be cut from it, in order."""

    text: str
    steps: list[StepText]


@dataclass(frozen=True)
class Cutting:
    """How a template's prompts are cut from a later one."""

    # Every prompt ends with this.
    ending: str
    # The start of `ending` that is still there once the reply is history.
    marker: str
    # Some templates rewrite all that stands before the newest user turn.
    within_user_turn: bool


def learn_cutting(fmt: Format) -> Cutting | None:
    """None if this template's prompts cannot be cut from a later one."""
    probes = [_probe(parallel) for parallel in (False, True)]
    rendered = [_prompts(fmt, probe) for probe in probes]
    # Some templates refuse parallel calls. A trace that has them is then refused as a whole too, and so not cut.
    known = [(probe, prompts) for probe, prompts in zip(probes, rendered, strict=True) if prompts]
    if not known:
        return None
    prompts = known[0][1]
    ending = commonprefix([prompt[::-1] for prompt in prompts])[::-1]
    # The first two steps of a probe are in one user turn, so nothing between them is rewritten.
    marker = commonprefix([ending, prompts[1][len(prompts[0]) - len(ending) :]])
    for within_user_turn in (False, True):
        cutting = Cutting(ending, marker, within_user_turn)
        if marker.strip() and all(_gives(fmt, probe, cutting, prompts) for probe, prompts in known):
            return cutting
    return None


def render(traces: Sequence[Trace], fmt: Format, cutting: Cutting | None) -> list[list[Passage]]:
    """Each trace's passages. A step that the template refuses is in none of them."""
    rendered = [_passages(fmt, trace, cutting) for trace in traces]
    cut = [
        (trace, passage)
        for trace, passages in zip(traces, rendered, strict=True)
        for passage in passages
        if len(passage.steps) > 1
    ]
    if all(_first_step_is_exact(fmt, trace, passage) for trace, passage in cut[:_SPOT_CHECKS]):
        return rendered
    return [_passages(fmt, trace, None) for trace in traces]


def _passages(fmt: Format, trace: Trace, cutting: Cutting | None) -> list[Passage]:
    if cutting is None or not _alternates(trace):
        return _one_by_one(fmt, trace, trace.targets)
    passages = []
    for turns in _spans(trace, cutting):
        passage = _cut(fmt, trace, turns, cutting) if len(turns) > 1 else None
        passages += [passage] if passage else _one_by_one(fmt, trace, turns)
    return passages


def _one_by_one(fmt: Format, trace: Trace, turns: list[int]) -> list[Passage]:
    passages = []
    for turn in turns:
        try:
            example = fmt.example(trace, turn)
        except TemplateError:
            continue
        passages.append(
            Passage(
                example.prompt,
                [StepText(turn, len(example.prompt), "", example.target, example.end)],
            )
        )
    return passages


def _alternates(trace: Trace) -> bool:
    """Whether the trace has the shape of the probes, about which alone we know what the template does."""
    roles = [turn.role for turn in trace.turns]
    pairs = set(pairwise(roles))
    odd = {("assistant", "assistant"), ("system", "assistant")}
    return roles[0] != "assistant" and "system" not in roles[1:] and not pairs & odd


def _spans(trace: Trace, cutting: Cutting) -> list[list[int]]:
    """The targets, grouped by the rendering that they can be cut from."""
    if not cutting.within_user_turn:
        return [trace.targets]
    spans = [list(span) for _, span in groupby(range(len(trace.turns)), lambda turn: trace.turns[turn].role == "user")]
    return [[turn for turn in span if trace.turns[turn].is_target] for span in spans]


def _cut(fmt: Format, trace: Trace, turns: list[int], cutting: Cutting) -> Passage | None:
    """None if the text is not as the probe foretold, as when a message quotes the marker."""
    replies = [turn for turn in range(turns[-1] + 1) if trace.turns[turn].role == "assistant"]
    try:
        text = fmt.prompt(trace.tools, trace.turns[: turns[-1]])
        targets = [fmt.target(trace.tools, trace.turns[: turn + 1]) for turn in turns]
    except TemplateError:
        return None
    places = _places_of(cutting.marker, text)
    if len(places) != len(replies) or text[places[-1] :] != cutting.ending:
        return None
    cuts = dict(zip(replies, places, strict=True))
    steps = [
        StepText(turn, cuts[turn], cutting.ending, target, fmt.end_of(trace.turns[turn]))
        for turn, target in zip(turns, targets, strict=True)
    ]
    return Passage(text, steps)


def _places_of(marker: str, text: str) -> list[int]:
    places = []
    place = text.find(marker)
    while place >= 0:
        places.append(place)
        place = text.find(marker, place + 1)
    return places


def _prompt_of(step: StepText, passage: Passage) -> str:
    return passage.text[: step.cut] + step.ending


def _first_step_is_exact(fmt: Format, trace: Trace, passage: Passage) -> bool:
    step = passage.steps[0]
    return _prompts(fmt, replace(trace, turns=trace.turns[: step.turn + 1])) == [_prompt_of(step, passage)]


def _prompts(fmt: Format, trace: Trace) -> list[str]:
    try:
        return [fmt.prompt(trace.tools, trace.turns[:turn]) for turn in trace.targets]
    except TemplateError:
        return []


def _gives(fmt: Format, probe: Trace, cutting: Cutting, prompts: list[str]) -> bool:
    """Whether cutting works on the probe, and gives these prompts for every step that is not refused."""
    passages = _passages(fmt, probe, cutting)
    wanted = dict(zip(probe.targets, prompts, strict=True))
    exact = all(_prompt_of(step, passage) == wanted[step.turn] for passage in passages for step in passage.steps)
    return exact and any(len(passage.steps) > 1 for passage in passages)


def _probe(parallel: bool) -> Trace:
    """Every kind of step, with and without a thought. Messages end differently, so only the template's text repeats."""
    tool = Tool("look_up", "Finds a thing.", {"type": "object", "properties": {"name": {"type": "string"}}})
    calls = (Call(tool.name, {"name": "a"}), Call(tool.name, {"name": "b"}))[: 1 + parallel]
    results = [Turn("tool", f"Found {number}") for number in range(len(calls))]
    turns = (
        Turn("system", "Be brief."),
        Turn("user", "Find it"),
        Turn("assistant", calls=calls, thought="First this."),
        *results,
        Turn("assistant", "Once more.", calls),
        *results,
        Turn("assistant", "Here it is.", thought="That is all."),
        Turn("user", "And a song?"),
        Turn("assistant"),
        Turn("user", "Then again!"),
        Turn("assistant", calls=calls),
        *results,
        Turn("assistant", calls=calls, thought="And again."),
        *results,
        Turn("assistant", "Done."),
    )
    return Trace("probe", (tool,), turns)
