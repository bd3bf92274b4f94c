"""Figures that describe a set of traces."""

import logging
from collections import Counter
from collections.abc import Iterable

from tooltune.data_prep.filters import numbers_in
from tooltune.trace import Trace

log = logging.getLogger(__name__)

_SHARES = ("parallel", "no_call", "answer", "numeric", "empty_thought")


class StepCounts:
    def __init__(self, traces: Iterable[Trace] = ()) -> None:
        self._counts: Counter[str] = Counter()
        for trace in traces:
            self.add(trace)

    def add(self, trace: Trace) -> None:
        for turn in (trace.turns[index] for index in trace.targets):
            self._counts["steps"] += 1
            self._counts["parallel"] += len(turn.calls) > 1
            self._counts["no_call"] += not turn.calls and not turn.content
            self._counts["answer"] += not turn.calls and bool(turn.content)
            self._counts["numeric"] += bool(numbers_in([call.arguments for call in turn.calls]))
            self._counts["empty_thought"] += not (turn.thought or (turn.calls and turn.content))

    def shares(self) -> dict[str, float]:
        return {name: round(self._counts[name] / max(1, self._counts["steps"]), 4) for name in _SHARES}

    def warn_of_empty_thoughts(self, target: str | None) -> None:
        if target == "hybrid" and (share := self.shares()["empty_thought"]) > 0.5:
            log.warning(
                "%.0f%% of the targets have an empty thought, so hybrid will mostly teach an empty one. "
                "Use the json target, or add data with thoughts.",
                100 * share,
            )
