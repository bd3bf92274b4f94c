"""Which items the `eval.*` settings ask for."""

from collections.abc import Sequence

from tooltune.config import EvalConfig
from tooltune.data_prep.pipeline import tasks_at, traces_at
from tooltune.data_prep.tool_lists import executor_for
from tooltune.envs import bfcl
from tooltune.envs.items import Benchmark
from tooltune.envs.scorers import steps
from tooltune.envs.task_sets import TaskSet, multi_turn_tasks, own_tasks
from tooltune.envs.toolbox import ToolAccess
from tooltune.errors import UsageError
from tooltune.trace import Trace

# What `eval.limit=auto` means on a CPU: items of each BFCL category, and steps or tasks of the user's own.
CPU_SAMPLE = 8
CPU_SAMPLE_OWN = 100
# As `eval.tasks`, it stands for the traces that training held out.
VALIDATION = "validation"


class Suite:
    """The user's own traces are those of `eval.path`, or else the ones that training held out.

    `tools` is the tool list for records that have none.
    """

    def __init__(self, config: EvalConfig, on_cpu: bool, tools: str | None, held_out: Sequence[Trace] = ()) -> None:
        self._config = config
        self._on_cpu = on_cpu
        self.own_traces = traces_at(config.path, tools) if config.path else list(held_out)
        self.own_tasks = _tasks(config, tools, held_out)
        self._access = None
        if config.tools:
            executor = executor_for([config.tools], config.tool_timeout)
            self._access = ToolAccess(executor, config.run_tools, config.isolated, config.reset)
            self._access.tell("eval.run_tools=true")

    def benchmarks(self, split: str) -> list[Benchmark | TaskSet]:
        """In the order in which they choose the best epoch. `split` chooses among BFCL's items."""
        found: list[Benchmark | TaskSet] = []
        if self.own_tasks:
            user = [self._config.judge, self._config.judge_url] if self._config.user == "simulated" else None
            found.append(own_tasks(self.own_tasks, self._access, self._limit(CPU_SAMPLE_OWN, split), user))
        if self.own_traces:
            found.append(steps.benchmark(self.own_traces, self._limit(CPU_SAMPLE_OWN, split)))
        if self._config.categories or not found:
            found += self._from_bfcl(self._config.categories or "non_live", split)
        return found

    def _from_bfcl(self, categories: str | list[str], split: str) -> list[Benchmark | TaskSet]:
        data = bfcl.load(self._config.bfcl_dir, self._config.prompt)
        limit = self._limit(CPU_SAMPLE, split)
        found: list[Benchmark | TaskSet] = []
        single_turn = data.benchmark(categories, split, limit)
        if single_turn.items:
            found.append(single_turn)
        items, sampled = data.multi_turn_sample(categories, split, limit)
        if items:
            found.append(multi_turn_tasks(data.name, split, items, sampled))
        if not found:
            raise UsageError(
                f"The {split} split has no items in these categories. Choose others, or another eval.split."
            )
        return found

    def _limit(self, sample: int, split: str) -> int | None:
        if self._config.limit != "auto":
            return self._config.limit
        return sample if self._on_cpu and split != "all" else None


def _tasks(config: EvalConfig, tools: str | None, held_out: Sequence[Trace]) -> list[Trace]:
    if config.tasks != VALIDATION:
        return tasks_at(config.tasks, tools or config.tools) if config.tasks else []
    if not held_out:
        raise UsageError(
            "eval.tasks=validation means the traces that training holds out, and there are none. "
            "Train with data.validation=0.1, or name a file, such as a run's validation.jsonl."
        )
    return list(held_out)
