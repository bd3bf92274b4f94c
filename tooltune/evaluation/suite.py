"""Which items the `eval.*` settings ask for."""

import logging
from collections.abc import Sequence
from typing import Any

from tooltune.config import EvalConfig
from tooltune.data_prep.pipeline import read_traces
from tooltune.errors import UsageError
from tooltune.scoring import bfcl, own
from tooltune.scoring.items import Benchmark
from tooltune.trace import Trace

log = logging.getLogger(__name__)

# What `eval.limit=auto` means on a CPU: items of each BFCL category, and steps of the user's own traces.
CPU_SAMPLE = 8
CPU_SAMPLE_OWN = 100


def traces_at(paths: Any) -> list[Trace]:
    traces, report = read_traces(paths)
    if report["steps_dropped"] or report["dropped"]:
        log.warning("Left out of %s: records %s, steps %s.", paths, report["dropped"], report["steps_dropped"])
    return traces


class Suite:
    """The user's own traces are those of `eval.path`, or else the ones that training held out."""

    def __init__(self, config: EvalConfig, on_cpu: bool, held_out: Sequence[Trace] = ()) -> None:
        self._config = config
        self._on_cpu = on_cpu
        self.own_traces = traces_at(config.path) if config.path else list(held_out)

    def benchmarks(self, split: str) -> list[Benchmark]:
        """The user's own traces come first, if there are any. `split` chooses among BFCL's items."""
        found = []
        if self.own_traces:
            found.append(own.benchmark(self.own_traces, self._limit(CPU_SAMPLE_OWN, split)))
        if self._config.categories or not self.own_traces:
            data = bfcl.load(self._config.bfcl_dir)
            found.append(data.benchmark(self._config.categories or "non_live", split, self._limit(CPU_SAMPLE, split)))
        if not all(benchmark.items for benchmark in found):
            raise UsageError(
                f"The {split} split has no items in these categories. Choose others, or another eval.split."
            )
        return found

    def _limit(self, sample: int, split: str) -> int | None:
        if self._config.limit != "auto":
            return self._config.limit
        return sample if self._on_cpu and split != "all" else None
