"""Figures that describe a set of traces, and warnings of what it will teach."""

import logging
from collections import Counter
from collections.abc import Iterable

from tooltune.data_prep.filters import numbers_in
from tooltune.data_prep.ledger import MENDS, Ledger
from tooltune.data_prep.sources.splits import HELD_OUT, OTHER_SPLIT
from tooltune.trace import Json, Trace

log = logging.getLogger(__name__)

# Of the rules by which data is read. It goes up when a release reads sound files otherwise than the one before.
EDITION = 3

_SHARES = ("parallel", "no_call", "answer", "numeric", "empty_thought")
_NAMES_SHOWN = 10
_LEFT_OUT = {
    HELD_OUT: "Left out as held-out data: {}. To read it, name its file or add @split=NAME.",
    OTHER_SPLIT: "Left out as another split or config: {}.",
    "archive": "Not read, since archives must be unpacked first: {}.",
    "rejects_file": "Not read, since it holds rejected records: {}.",
    "other_file": "Not read, since the suffix is not one of data: {}. Name a file to read it.",
}


class StepCounts:
    """What kinds of step the traces train on."""

    def __init__(self, traces: Iterable[Trace] = ()) -> None:
        self._counts: Counter[str] = Counter()
        # How many traces each teacher wrote, of those that `generate` made.
        self.teachers: Counter[str] = Counter()
        for trace in traces:
            self.add(trace)

    def add(self, trace: Trace) -> None:
        if trace.synthetic:
            self.teachers[trace.synthetic["teacher"]] += 1
        for index in trace.targets:
            turn = trace.turns[index]
            self._counts["steps"] += 1
            self._counts["parallel"] += len(turn.calls) > 1
            self._counts["no_call"] += not turn.calls and not turn.content
            self._counts["answer"] += not turn.calls and bool(turn.content)
            self._counts["numeric"] += bool(numbers_in([call.arguments for call in turn.calls]))
            self._counts["empty_thought"] += not (turn.thought or (turn.calls and turn.content))
            # An answer after a result does not show when to leave the tools alone.
            asked = trace.turns[index - 1].role == "user"
            self._counts["declines"] += asked and bool(trace.tools) and not turn.calls

    def shares(self) -> dict[str, float]:
        return {name: round(self._counts[name] / max(1, self._counts["steps"]), 4) for name in _SHARES}

    @property
    def declines(self) -> int:
        """The steps that answer the user with no call, though tools are offered."""
        return self._counts["declines"]

    def warn_of_empty_thoughts(self, target: str | None) -> None:
        if target == "hybrid" and (share := self.shares()["empty_thought"]) > 0.5:
            log.warning(
                "%.0f%% of the targets have an empty thought, so hybrid will mostly teach an empty one. "
                "Use the json target, or add data with thoughts.",
                100 * share,
            )


def data_report(ledger: Ledger, counts: StepCounts) -> Json:
    """The ledger's accounts, with the shares, and the sentences that the summary ends with."""
    warnings = _teaching_warnings(ledger, counts) if ledger.kept else []
    report = ledger.report() | {"shares": counts.shares(), "notes": notes(ledger), "warnings": warnings}
    return report | {"teachers": dict(counts.teachers)} if counts.teachers else report


def notes(ledger: Ledger) -> list[str]:
    """One sentence for each reason for which files, keys or rows were not read, and one for nulls that may be lost."""
    lines = []
    for why, sentence in _LEFT_OUT.items():
        names = [name for name, reason in ledger.left_out.items() if reason == why]
        if len(names) > _NAMES_SHOWN:
            names[_NAMES_SHOWN:] = [f"and {len(names) - _NAMES_SHOWN} more, which the report lists"]
        if names:
            lines.append(sentence.format(", ".join(names)))
    if ledger.unsure_nulls:
        lines.append(
            "A struct column cannot tell a null from an argument that was left out, so these were left out: "
            f"{', '.join(sorted(ledger.unsure_nulls)[:_NAMES_SHOWN])}. To keep nulls, store arguments as JSON text."
        )
    return lines


def _teaching_warnings(ledger: Ledger, counts: StepCounts) -> list[str]:
    warnings = []
    if not ledger.call_steps:
        warnings.append("No call survived, so this data teaches the model never to use a tool.")
    elif ledger.call_steps_dropped > ledger.call_steps:
        warnings.append(
            f"Most calls were dropped ({ledger.call_steps_dropped} against {ledger.call_steps} kept), "
            "so this data teaches the model to call too seldom. See the rejects."
        )
    if ledger.call_steps and not counts.declines:
        warnings.append(
            "No example declines to call, so this data teaches the model to call whatever is asked. "
            "If that is not meant, add some with --no-call or --off-topic (data.augment.no_call in training)."
        )
    if missing := ledger.dropped["no_tool_list"]:
        warnings.append(f"{missing} records make calls, but list no tools. {MENDS['no_tool_list']}")
    return warnings
