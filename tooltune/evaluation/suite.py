"""Which items the `eval.*` settings ask for."""

from collections.abc import Sequence

from tooltune.config import EvalConfig
from tooltune.data_prep.pipeline import traces_at
from tooltune.errors import UsageError
from tooltune.scoring import bfcl, own
from tooltune.scoring.items import Benchmark
from tooltune.trace import Trace

# What `eval.limit=auto` means on a CPU: items of each BFCL category, and steps of the user's own traces.
CPU_SAMPLE = 8
CPU_SAMPLE_OWN = 100


class Suite:
    """The user's own traces are those of `eval.path`, or else the ones that training held out.

    `tools` is the tool list for records of `eval.path` that have none.
    """

    def __init__(self, config: EvalConfig, on_cpu: bool, tools: str | None, held_out: Sequence[Trace] = ()) -> None:
        self._config = config
        self._on_cpu = on_cpu
        self.own_traces = traces_at(config.path, tools) if config.path else list(held_out)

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
