"""Runs `generate` from start to end, and writes its files."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tooltune.data_prep.pipeline import traces_at
from tooltune.data_prep.tool_lists import open_tools
from tooltune.datagen.outputs import Outputs, rows_in
from tooltune.datagen.synthesis import summary
from tooltune.datagen.synthesis.batch import Batch
from tooltune.datagen.synthesis.journal import TeacherJournal
from tooltune.datagen.synthesis.knowledge import study_tools
from tooltune.datagen.synthesis.seeds import Seeds, read_seeds
from tooltune.datagen.synthesis.teacher import CapReached, Teacher
from tooltune.datagen.synthesis.toolbox import Toolbox
from tooltune.datagen.synthesis.writing import Writer, Written, can_judge
from tooltune.errors import RunError, UsageError
from tooltune.inference.request import PolicySource
from tooltune.trace import Json, Trace
from tooltune.utils.files import write_jsonl
from tooltune.utils.progress import shown

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GenerateJob:
    """The arguments of the command. `judge` is auto, yes or no."""

    tools: str
    output: Path
    traces: int
    tasks: int
    teacher: str
    seeds: str | None
    run_tools: bool
    tool_timeout: float
    judge: str
    max_tokens: int | None
    thinking_tokens: int
    seed: int
    force: bool = False

    @property
    def outputs(self) -> Outputs:
        paths = [self.output, self.beside_output(".tasks.jsonl")]
        return Outputs("generate", paths, self.beside_output(".journal"), self.force)

    def beside_output(self, suffix: str) -> Path:
        return self.output.with_name(f"{self.output.stem}{suffix}")


def generate(job: GenerateJob, source: PolicySource) -> None:
    _check_output(job)
    offered = open_tools(job.tools, job.tool_timeout)
    if job.run_tools and offered.executor is None:
        raise UsageError(f"{job.tools} holds only schemas, which cannot be run. Leave --run-tools out.")
    # They reach the teacher and the output, so keys in them are redacted.
    seed_traces = traces_at(job.seeds, job.tools, redact=True) if job.seeds else []
    journal = TeacherJournal(job.beside_output(".journal"))
    with (
        closing(Toolbox(offered, job.run_tools, journal)) as toolbox,
        Teacher(job.teacher, source, journal, job.max_tokens, job.thinking_tokens) as teacher,
    ):
        seeds = read_seeds(seed_traces, toolbox)
        _tell_what_runs(toolbox)
        try:
            traces, tasks = _batches(job, toolbox, seeds, teacher)
        except CapReached:
            raise RunError(
                "--max-tokens ran out before any trace was begun. Raise it, and repeat the command."
            ) from None
        is_capped = _fill(traces, "traces", teacher) or (not traces.gave_up and _fill(tasks, "tasks", teacher))
    _write(job, toolbox, traces, tasks, fell_short=is_capped or traces.gave_up)
    spent = f"read {teacher.prompt_tokens:,} tokens and wrote {teacher.new_tokens:,}"
    print(f"In {teacher.asked:,} replies, the teacher {spent}.")
    _tell_shortfall(job, toolbox, teacher, traces, tasks, is_capped)


def _check_output(job: GenerateJob) -> None:
    outputs = {path.resolve() for path in job.outputs.paths}
    if outputs & {Path(name).resolve() for name in (job.tools, job.seeds) if name}:
        raise UsageError(f"{job.output} would replace an input. Choose another name.")
    job.outputs.check()


def _tell_what_runs(toolbox: Toolbox) -> None:
    simulated = [name for name in toolbox.tools if name not in toolbox.runnable]
    if toolbox.runnable:
        log.info("These tools will be run: %s.", ", ".join(name for name in toolbox.tools if name in toolbox.runnable))
    if simulated:
        log.info("These will not be run, and their results are simulated: %s.", ", ".join(simulated))


def _batches(job: GenerateJob, toolbox: Toolbox, seeds: Seeds, teacher: Teacher) -> tuple[Batch, Batch]:
    judges = job.judge == "yes" or (job.judge == "auto" and teacher.finish([can_judge()])[0])
    if job.judge == "auto" and not judges:
        log.info("The teacher misjudged a known case, so it will not judge, and is held closer to the plans.")
    knowledge = study_tools(toolbox, seeds, teacher, job.seed, is_strong=judges)
    writer = Writer(knowledge, judges)
    traces = Batch(knowledge, writer, job.traces, job.seed)
    return traces, Batch(knowledge, writer, job.tasks, job.seed, apart_from=traces)


def _fill(batch: Batch, unit: str, teacher: Teacher) -> bool:
    """Whether the cap on tokens ended it."""
    try:
        for _ in shown(batch.fill(teacher), "Generating", unit, batch.wanted):
            pass
    except CapReached:
        return True
    return False


def _write(job: GenerateJob, toolbox: Toolbox, traces: Batch, tasks: Batch, fell_short: bool) -> None:
    """A run that fell short does not replace a fuller output of an earlier one."""
    traces_file, tasks_file = job.outputs.paths
    rejects_file = job.beside_output(".rejects.jsonl")
    write_jsonl(rejects_file, _rows(traces.rejected + tasks.rejected, "rejected", job, toolbox))
    summary.show_funnel([traces, tasks])
    summary.show_coverage(traces, toolbox)
    if fell_short and (rows_in(traces_file) > len(traces.kept) or rows_in(tasks_file) > len(tasks.kept)):
        print(f"{traces_file} and {tasks_file} hold more than this run made, so they are left as they were.")
    else:
        rows = _rows(traces.kept, "generated", job, toolbox), _rows(tasks.kept, "generated-task", job, toolbox)
        job.outputs.write(dict(zip(job.outputs.paths, rows, strict=True)))
        print(f"Wrote {len(traces.kept)} traces to {job.output}, and {len(tasks.kept)} held-out tasks to {tasks_file}.")
    print(f"The rejects, with their reasons, are in {rejects_file}.")


def _rows(conversations: list[Written], prefix: str, job: GenerateJob, toolbox: Toolbox) -> Iterator[Json]:
    # The name goes as far as the model card, where a path of this machine does not belong.
    teacher = Path(job.teacher).resolve().name if Path(job.teacher).exists() else job.teacher
    for number, written in enumerate(conversations, 1):
        plan = written.plan
        simulated = [f"call_{place}" for place, action in enumerate(plan.actions) if action.simulated]
        trace = Trace(
            id=f"{prefix}-{number}",
            tools=tuple(toolbox.tools.values()),
            turns=tuple(written.turns),
            free_arguments=plan.free_arguments,
            read_only=tuple(sorted(toolbox.read_only)),
            synthetic={"teacher": teacher, "kind": plan.kind.value, "simulated_results": simulated},
        )
        fault = {"reason": written.fault.reason, "detail": written.fault.detail} if written.fault else {}
        yield fault | trace.to_json()


def _tell_shortfall(
    job: GenerateJob, toolbox: Toolbox, teacher: Teacher, traces: Batch, tasks: Batch, is_capped: bool
) -> None:
    if toolbox.breakdowns:
        log.warning("%d calls gave no result. The first: %s.", len(toolbox.breakdowns), toolbox.breakdowns[0])
    if is_capped:
        raise RunError(f"--max-tokens {job.max_tokens} is spent. To go on, raise it and repeat the command.")
    if traces.gave_up:
        raise RunError(
            f"Stopped at {len(traces.kept)} of {job.traces} traces, since hardly any more were kept: "
            f"{summary.commonest_reason(traces)}. Ask for fewer, or give --seeds{teacher.advice()}."
        )
    if tasks.gave_up:
        log.warning("There are only %d held-out tasks: %s.", len(tasks.kept), summary.commonest_reason(tasks))
