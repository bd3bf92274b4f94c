"""`tooltune sample`: rolls a model out several times on each task, and writes what can be learned from that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from tooltune import ranks as launch
from tooltune.config import EndpointConfig, ModelConfig, TargetConfig
from tooltune.data_prep.sources import resolve
from tooltune.data_prep.tool_lists import executor_for
from tooltune.datagen.outputs import Outputs, beside
from tooltune.datagen.rejection_sampling import SampledData
from tooltune.datagen.task_file import input_files, read_tasks, warn_if_scored
from tooltune.envs.resumable import ResumableRollout
from tooltune.envs.rollout import Episode, Prompting
from tooltune.envs.task_sets import own_tasks
from tooltune.envs.toolbox import ToolAccess
from tooltune.errors import Stopped, UsageError
from tooltune.evaluation.breakdowns import LOCAL_TOLERANCE, check_breakdowns
from tooltune.evaluation.naming import identify
from tooltune.inference import adapters
from tooltune.inference.local import LocalSource
from tooltune.inference.request import Sampling
from tooltune.reporting import tables
from tooltune.trace import Trace
from tooltune.utils.files import digest

_MOST_LISTED = 20


@dataclass(frozen=True)
class SampleJob:
    """The arguments of the command."""

    run: str
    tasks: str
    output: Path
    pairs: Path | None
    tools: str | None
    tool_timeout: float
    attempts: int
    sampling: Sampling
    batch_size: int
    model: ModelConfig
    bfcl_dir: str | None
    run_tools: bool = False
    isolated: bool = False
    reset: str | None = None
    force: bool = False

    @property
    def journals(self) -> Path:
        return beside(self.output, ".episodes")

    @property
    def outputs(self) -> Outputs:
        return Outputs("sample", [path for path in (self.output, self.pairs) if path], self.journals, self.force)


def sample(job: SampleJob) -> None:
    ranks = launch.current()
    traces = ranks.each(lambda: read_tasks(job.tasks, job.tools, job.bfcl_dir))
    ranks.once(lambda: _check_outputs(job))
    ranks.once(lambda: warn_if_scored(traces, job.run))
    spec = ranks.each(lambda: adapters.find(job.run, job.model, TargetConfig("auto")))
    executor = ranks.each(lambda: executor_for([job.tools], job.tool_timeout) if job.tools else None)
    access = ToolAccess(executor, job.run_tools, job.isolated, job.reset) if executor else None
    if access:
        access.tell("--run-tools")
    tasks = own_tasks(traces, access)

    # Named after all that shapes an attempt, but not their number: asking for more goes on from those that there are.
    name = digest([identify(spec, EndpointConfig()).to_json(), tasks.content, _sampling_text(job.sampling)])[:8]
    journal = tasks.journal(job.journals / f"{name}.jsonl")
    rollout = ResumableRollout(
        ranks, job.attempts, tasks.max_steps, Prompting(job.sampling), job.batch_size, tasks.takes_turns
    )
    try:
        with ranks.catching_signals():
            episodes = rollout.run(LocalSource(spec, job.batch_size), tasks.tasks, journal, "Sampling")
    except Stopped:
        raise Stopped("Stopped. The attempts so far are saved, so repeat the command to go on.") from None
    check_breakdowns(episodes, LOCAL_TOLERANCE)
    by_task = [list(attempts) for _, attempts in groupby(episodes, key=lambda episode: episode.trace.id)]
    ranks.once(lambda: _write(job, traces, by_task))


def _sampling_text(sampling: Sampling) -> str:
    """Episodes are stored under its hash, so it is spelled out and does not follow the class."""
    return (
        f"Sampling(max_new_tokens={sampling.max_new_tokens!r}, temperature={sampling.temperature!r}, "
        f"top_p={sampling.top_p!r}, seed={sampling.seed!r})"
    )


def _check_outputs(job: SampleJob) -> None:
    outputs = [path.resolve() for path in (job.output, job.pairs) if path]
    inputs = {file.resolve() for source in resolve(job.tasks, whole=True) for file in source.files}
    if len(set(outputs)) < len(outputs) or inputs & set(outputs):
        raise UsageError("The tasks, the successes and the pairs need a file each. Choose other names.")
    for path in set(outputs) & input_files(job.run) if not job.force else ():
        raise UsageError(f"{job.run} was trained or scored on {path}. Choose another name, or pass --force.")
    job.outputs.check()


def _write(job: SampleJob, tasks: Sequence[Trace], by_task: Sequence[Sequence[Episode]]) -> None:
    data = SampledData()
    for task, attempts in zip(tasks, by_task, strict=True):
        data.add(task, attempts)
    files = {job.output: data.successes, job.pairs: data.pairs}
    job.outputs.write({path: map(Trace.to_json, traces) for path, traces in files.items() if path})
    _show_rates(tasks, by_task)
    print(f"Wrote {len(data.successes)} distinct successes to {job.output}.")
    if job.pairs:
        print(f"Wrote {len(data.pairs)} pairs to {job.pairs}. Their chosen side is: {_listed(data.chosen_from)}.")
    if data.left_out:
        print(f"Attempts that gave nothing: {_listed(data.left_out)}.")


def _show_rates(tasks: Sequence[Trace], by_task: Sequence[Sequence[Episode]]) -> None:
    attempts = len(by_task[0])
    passes = [sum(episode.verdict.strict for episode in episodes) for episodes in by_task]
    print(f"{len(tasks)} tasks, {attempts} attempts each. Percent passed, with 95% intervals:")
    print(f"  pass@1: {tables.interval(sum(passes), attempts * len(tasks), attempts)}")
    if attempts > 1:
        print(f"  pass@{attempts}: {tables.interval(sum(map(bool, passes)), len(tasks))}")
    errors = Counter(each.verdict.error for episodes in by_task for each in episodes if each.verdict.error)
    print(f"Failures: {_listed(errors)}.")
    if unsolved := [task.id for task, count in zip(tasks, passes, strict=True) if not count]:
        more = f", and {len(unsolved) - _MOST_LISTED} more" if len(unsolved) > _MOST_LISTED else ""
        print(f"Never solved: {', '.join(unsolved[:_MOST_LISTED])}{more}.")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common()) or "none"
