"""From the user's files to token sequences, with the data report."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import IO, TYPE_CHECKING

import numpy as np

from tooltune.config import DataConfig
from tooltune.data_prep.audit import StepCounts, data_report
from tooltune.data_prep.ledger import MENDS, Draft, Ledger
from tooltune.data_prep.pipeline import TODAYS_RULES, ReadingRules, prepare
from tooltune.data_prep.sources import Source
from tooltune.envs import bfcl
from tooltune.evaluation.conventions import habits
from tooltune.evaluation.seen import request_keys
from tooltune.formats.base import Format
from tooltune.messages.faults import Dropped
from tooltune.trace import Json, Trace
from tooltune.training.data.datum import Example, Step, group_of, join_steps
from tooltune.training.data.tokenize import tokenise
from tooltune.utils.files import file_digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

# Steps of the training data on which the finished adapter is tried.
FIT_STEPS = 32
_FIRST_SAMPLES = 16
_MAX_SAMPLES = 200
_LARGE_LOSS = 0.2


@dataclass(frozen=True)
class Encoding:
    """How traces become tokens. A step of more than `max_length` tokens is not trained on."""

    fmt: Format
    tokenizer: "PreTrainedTokenizerBase"
    max_length: int
    as_pairs: bool = False
    rules: ReadingRules = TODAYS_RULES


class TooLong:
    """Counts the steps that pass the limit on length, among all steps and among those that follow a tool's result."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._steps: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()

    def passes_limit(self, trace: Trace, turn: int, step: Step) -> bool:
        kinds = ["steps", "steps after a tool's result"] if trace.turns[turn - 1].role == "tool" else ["steps"]
        self._steps.update(kinds)
        if too_long := len(step.ids) > self.limit:
            self._lost.update(kinds)
        return too_long

    def large_loss(self) -> str | None:
        """Words for it, if so many are lost that the rest would teach another job."""
        for kind, lost in self._lost.items():
            if lost > _LARGE_LOSS * self._steps[kind]:
                return f"{lost} of {self._steps[kind]} {kind}"
        return None


@dataclass
class Prepared:
    """`queries` holds the `request_keys` of the traces trained on, and `samples` some traces that show their tools.

    `drawn` are enough for `FIT_STEPS`, at random, since a file's first may not be typical of it.
    `lost_calls` says why the rest would not teach the calls of the data, if that is so.
    """

    dataset: list[Example]
    held_out: list[Trace]
    report: Json
    queries: set[str]
    samples: list[Trace]
    drawn: list[Trace]
    too_long: TooLong
    lost_calls: str | None


def describe_inputs(sources: list[Source]) -> list[Json]:
    """What a run records of its sources, so that a resume can tell whether they have changed."""
    return [
        {
            "name": source.name,
            "public": source.public,
            "license": source.license,
            "sha256": {file.name if source.public else str(file): file_digest(file) for file in source.files},
        }
        for source in sources
    ]


def encode_sources(
    sources: list[Source],
    options: DataConfig,
    encoding: Encoding,
    seed: int,
    bfcl_dir: str | None = None,
    rejects: IO[str] | None = None,
) -> Prepared:
    ledger = Ledger(rejects, options.strict)
    avoid = bfcl.queries(bfcl_dir) if options.decontaminate else []
    train, held = prepare(sources, options, ledger, seed, avoid, encoding.rules)
    drafts = list(train)
    dataset = []
    kept = []
    too_long = TooLong(encoding.max_length)
    for draft, encoded in (_as_pairs if encoding.as_pairs else _as_traces)(drafts, encoding, ledger, too_long):
        dataset.append(encoded)
        kept.append(ledger.keep(draft))
    ledger.require_some()
    held_out = [ledger.keep(draft) for draft in held]
    counts = StepCounts(kept)
    counts.teachers += StepCounts(held_out).teachers  # The report's number of traces has these too.
    counts.warn_of_empty_thoughts(encoding.fmt.name)
    report = data_report(ledger, counts) | {"validation_traces": len(held_out)}
    queries = {key for trace in kept for key in request_keys(trace.turns)}
    drawn = Random(0).sample(kept, min(len(kept), FIT_STEPS))
    return Prepared(dataset, held_out, report, queries, _samples(kept), drawn, too_long, _lost_calls(ledger))


def _lost_calls(ledger: Ledger) -> str | None:
    """Records with no call need no tool list and seldom have a fault, so they are what such a loss leaves."""
    unlisted = ledger.dropped["no_tool_list"]
    if unlisted > _LARGE_LOSS * (unlisted + ledger.kept + ledger.dropped["over_limit"]):
        return f"{unlisted} of {ledger.read} records make calls, but list no tools. {MENDS['no_tool_list']}"
    if ledger.call_steps_dropped and not ledger.call_steps:
        reasons = ", ".join(f"{reason} ({count})" for reason, count in (ledger.dropped | ledger.steps_dropped).items())
        return f"Every call was dropped. The reasons are {reasons}; `tooltune inspect` shows an example of each."
    return None


def _as_traces(
    drafts: list[Draft], encoding: Encoding, ledger: Ledger, too_long: TooLong
) -> Iterator[tuple[Draft, Example]]:
    for draft in drafts:
        draft.keep_only_chosen()
    tokenised = tokenise([draft.trace for draft in drafts], encoding.fmt, encoding.tokenizer)
    for draft, steps in zip(drafts, tokenised, strict=True):
        _refuse_unfit_steps(draft, steps, too_long, ledger)
        if draft.trace.targets:
            yield draft, join_steps([steps[turn] for turn in draft.trace.targets], group_of(draft.trace))


def _as_pairs(
    drafts: list[Draft], encoding: Encoding, ledger: Ledger, too_long: TooLong
) -> Iterator[tuple[Draft, Example]]:
    for draft in drafts:
        if not draft.trace.rejected:
            ledger.refuse_all(draft, Dropped("not_a_pair"))
    pairs = [draft for draft in drafts if draft.trace.rejected]
    sides = [side for draft in pairs for side in (draft.trace, draft.trace.with_rejected())]
    tokenised = list(tokenise(sides, encoding.fmt, encoding.tokenizer))
    for draft, *both in zip(pairs, tokenised[::2], tokenised[1::2], strict=True):
        for steps in both:
            if draft.trace.targets:
                _refuse_unfit_steps(draft, steps, too_long, ledger)
        if not draft.trace.targets:
            continue
        chosen, rejected = (join_steps(list(steps.values())).datums[0] for steps in both)
        if np.array_equal(chosen.ids, rejected.ids):
            ledger.refuse_all(draft, Dropped("same_sides", f"target={encoding.fmt.name} writes both alike"))
            continue
        pair = replace(chosen, rejected=rejected)
        yield draft, Example([pair], group_of(draft.trace), len(chosen.ids) + len(rejected.ids))


def encode_traces(traces: list[Trace], encoding: Encoding, kind: str = "replay examples") -> list[Example | None]:
    """For traces that are added to the data set. None stands for one with a step that the model cannot take."""
    dataset = []
    for trace, steps in zip(traces, tokenise(traces, encoding.fmt, encoding.tokenizer), strict=True):
        fits = all(step.prompt and len(step.ids) <= encoding.max_length for step in steps.values())
        dataset.append(join_steps(list(steps.values()), group_of(trace)) if fits else None)
    if unfit := sum(example is None for example in dataset):
        log.warning("%d %s are not trained on: they are too long, or the template refuses them.", unfit, kind)
    return dataset


def _refuse_unfit_steps(draft: Draft, steps: dict[int, Step], too_long: TooLong, ledger: Ledger) -> None:
    reasons = {}
    for turn, step in steps.items():
        if not step.prompt:
            reasons[turn] = Dropped("template_refused", "the model's chat template cannot render this step")
        elif too_long.passes_limit(draft.trace, turn, step):
            reasons[turn] = Dropped("too_long", f"{len(step.ids)} tokens, over the limit of {too_long.limit}")
    ledger.refuse(draft, reasons)


def _samples(traces: list[Trace]) -> list[Trace]:
    """The first few traces, and each later one that brings a new tool or a new habit, such as a call for a greeting."""
    samples: list[Trace] = []
    tools: set[str] = set()
    known: set[str] = set()
    for trace in traces:
        names = {tool.name for tool in trace.tools}
        shown = habits(trace)
        if len(samples) < _FIRST_SAMPLES or not shown <= known or (len(samples) < _MAX_SAMPLES and not names <= tools):
            samples.append(trace)
            tools |= names
            known |= shown
    return samples
