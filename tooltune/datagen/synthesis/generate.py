"""Runs `generate` from start to end, and writes its files."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from tooltune.data_prep.containers import open_text
from tooltune.data_prep.pipeline import traces_at
from tooltune.data_prep.synth.scenes import thought
from tooltune.data_prep.tool_lists import open_tools
from tooltune.datagen.assistant import Assistant, examples_among
from tooltune.datagen.checks import choices_of, is_given
from tooltune.datagen.judging import RULES_BY_STEP, trusted_subjects
from tooltune.datagen.outputs import Outputs, beside, rows_in
from tooltune.datagen.synthesis import study, summary
from tooltune.datagen.synthesis.batch import Batch
from tooltune.datagen.synthesis.conversation import Written
from tooltune.datagen.synthesis.language import language_of
from tooltune.datagen.synthesis.rule_cases import seeds_by_rule
from tooltune.datagen.synthesis.seeds import Seeds
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.synthesis.toolbox import Toolbox
from tooltune.datagen.teacher import CapReached, Teacher, TeacherOptions
from tooltune.datagen.trial import try_teacher
from tooltune.envs.scorers.judge import RULES
from tooltune.envs.scorers.mentions import mentions
from tooltune.envs.toolbox import ToolAccess
from tooltune.errors import RunError, UsageError
from tooltune.redaction import MAX_TEXT_CHARS, VAULT
from tooltune.store.journal import KeyedJournal
from tooltune.tools.executor import ToolsDown
from tooltune.trace import Json, Trace, Turn
from tooltune.utils.files import write_jsonl

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GenerateJob:
    """The arguments of the command."""

    tools: str
    output: Path
    traces: int
    tasks: int
    seeds: str | None
    system: Path | None
    language: str | None
    topics: Path | None
    run_tools: bool
    isolated: bool
    reset: str | None
    tool_timeout: float
    seed: int
    force: bool

    @property
    def outputs(self) -> Outputs:
        return Outputs("generate", [self.output, beside(self.output, ".tasks.jsonl")], force=self.force)


def generate(job: GenerateJob, options: TeacherOptions) -> None:
    job.outputs.check(inputs=[job.tools, job.seeds, job.system, job.topics])
    journal = KeyedJournal(beside(job.output, ".journal"))
    if old := sum("cut_off" in row for row in journal.rows.values()):
        log.warning(
            "%s has %d replies to an earlier release's prompts. They are kept, but not used.", journal.path, old
        )
    with closing(_toolbox(job, journal)) as toolbox, Teacher(options, journal) as teacher:
        try:
            setting = _study(job, toolbox, teacher)
            traces = Batch(setting, job.traces, job.seed)
            tasks = Batch(setting, job.tasks, job.seed, apart_from=traces)
            is_capped = _fill(traces, tasks, teacher)
        except CapReached:
            raise RunError(
                "--max-tokens ran out before any trace was begun. Raise it, and repeat the command."
            ) from None
        except ToolsDown as down:
            raise RunError(f"The tools did not start ({down}). The work is saved, so repeat the command.") from None
    _write(job, setting, options.public_name, traces, tasks, fell_short=is_capped or traces.gave_up)
    print(teacher.spending())
    _tell_shortfall(teacher, traces, tasks, is_capped)


def _toolbox(job: GenerateJob, journal: KeyedJournal) -> Toolbox:
    offered = open_tools(job.tools, job.tool_timeout)
    if job.run_tools and offered.executor is None:
        raise UsageError(f"{job.tools} holds only schemas, which cannot be run. Leave --run-tools out.")
    if (job.isolated or job.reset) and not job.run_tools:
        raise UsageError("--isolated and --reset are for tools that write. Pass --run-tools too.")
    access = ToolAccess(offered.executor, job.run_tools, job.isolated, job.reset) if offered.executor else None
    toolbox = Toolbox(offered, access, journal)
    if run := [name for name in toolbox.tools if name in toolbox.runnable]:
        log.info("These tools will be run: %s.", ", ".join(run))
    if simulated := [name for name in toolbox.tools if name not in run]:
        log.info("These will not be run, and their results are simulated: %s.", ", ".join(simulated))
    if access and access.takes_turns:
        log.info("Conversations may share the tools' state, so they take turns. If they do not, pass --isolated.")
    return toolbox


def _study(job: GenerateJob, toolbox: Toolbox, teacher: Teacher) -> Setting:
    tools = tuple(toolbox.tools.values())
    seeds = Seeds(traces_at(job.seeds, job.tools) if job.seeds else [], tools)
    system = _read_text(job.system) if job.system else seeds.system
    topics = [line.strip() for line in _read_text(job.topics).splitlines() if line.strip()] if job.topics else []
    examples = examples_among(seeds.traces)
    assistant = try_teacher(teacher, seeds.traces, Assistant(examples, seeds.only_calls))

    judged = trusted_subjects(teacher)
    rules = study.rules_in(system, tools, teacher)
    if rules and not judged & {RULES, RULES_BY_STEP} and teacher.options.judge == "auto":
        raise UsageError(
            f"The system prompt has {len(rules)} rules, and the teacher cannot be trusted to tell when one is broken. "
            f"{teacher.advice()} To let it judge all the same, pass --judge yes, and read what it keeps."
        )
    language = language_of(job.language, seeds, teacher, is_small=assistant.uses_menu)
    records = study.real_records(toolbox, seeds, teacher)
    texts = study.made_up_texts(toolbox, seeds, records, language, teacher) if assistant.uses_menu else {}
    setting = Setting(toolbox, seeds, system, assistant, rules, language, topics, records, judged, texts)
    return replace(setting, cases=seeds_by_rule(setting, teacher)) if assistant.uses_menu else setting


def _read_text(path: Path) -> str:
    """With stand-ins for its secrets, since it reaches the teacher and the output."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file.")
    with open_text(path) as file:
        text = file.read(MAX_TEXT_CHARS + 1).strip()
    if not 0 < len(text) <= MAX_TEXT_CHARS or text != text.encode(errors="replace").decode():
        raise UsageError(f"{path} must hold 1 to {MAX_TEXT_CHARS:,} characters of text, saved as UTF-8.")
    return VAULT.hide(text)


def _fill(traces: Batch, tasks: Batch, teacher: Teacher) -> bool:
    """Whether the cap on tokens ended it."""
    before = teacher.tokens
    try:
        for batch, unit in ((traces, "traces"), (tasks, "tasks")):
            for _ in () if traces.gave_up else batch.fill(teacher):
                kept = len(traces.kept) + len(tasks.kept)
                likely = before + (teacher.tokens - before) * (traces.wanted + tasks.wanted) / max(kept, 1)
                log.info(
                    "Kept %d of %d %s, from %d played. The whole run will take about %s tokens; %s are spent.",
                    *(len(batch.kept), batch.wanted, unit, len(batch.played)),
                    *(f"{round(likely, -3):,.0f}", f"{teacher.tokens:,}"),
                )
    except CapReached:
        return True
    return False


def _write(job: GenerateJob, setting: Setting, teacher: str, traces: Batch, tasks: Batch, fell_short: bool) -> None:
    """A run that fell short does not replace a fuller output of an earlier one."""
    traces_file, tasks_file = job.outputs.paths
    rejects_file = beside(job.output, ".rejects.jsonl")
    write_jsonl(rejects_file, _rows(traces.rejected + tasks.rejected, "rejected", teacher, setting))
    summary.show_funnel([traces, tasks])
    summary.show_coverage(traces, setting)
    if fell_short and (rows_in(traces_file) > len(traces.kept) or rows_in(tasks_file) > len(tasks.kept)):
        print(f"{traces_file} and {tasks_file} hold more than this run made, so they are left as they were.")
    else:
        rows = _rows(traces.kept, "generated", teacher, setting), _rows(tasks.kept, "generated-task", teacher, setting)
        job.outputs.write(dict(zip(job.outputs.paths, rows, strict=True)))
        print(f"Wrote {len(traces.kept)} traces to {job.output}, and {len(tasks.kept)} held-out tasks to {tasks_file}.")
    print(f"The rejects, with their reasons, are in {rejects_file}.")


def _rows(conversations: Sequence[Written], prefix: str, teacher: str, setting: Setting) -> Iterator[Json]:
    for number, written in enumerate(conversations, 1):
        rng = Random(written.scenario.seed)
        simulated = [f"call_{place}" for place in written.simulated]
        trace = Trace(
            id=f"{prefix}-{number}",
            tools=setting.tools,
            turns=tuple(_with_thought(turn, rng) for turn in written.turns),
            free_arguments=_free_arguments(written, setting),
            read_only=tuple(sorted(setting.toolbox.read_only)),
            synthetic={"teacher": teacher, "kind": written.kind.value, "simulated_results": simulated},
        )
        fault = {"reason": written.fault.reason, "detail": written.fault.detail} if written.fault else {}
        yield fault | trace.to_json()


def _with_thought(turn: Turn, rng: Random) -> Turn:
    """A stock one, for the `hybrid` target."""
    if turn.role != "assistant":
        return turn
    return replace(turn, thought=thought(turn.calls, rng) if turn.calls else "No call is needed now, so I answer.")


def _free_arguments(written: Written, setting: Setting) -> tuple[str, ...]:
    """The texts that the teacher worded itself. A task cannot ask for its very words."""
    free = set()
    for place, turn in enumerate(written.turns):
        for call in turn.calls:
            tool = setting.toolbox.tools.get(call.name)
            schemas = tool.parameters.get("properties", {}) if tool else {}
            for name, value in call.arguments.items():
                is_text = isinstance(value, str) and not choices_of(schemas.get(name))
                if is_text and (
                    len(value.split()) > 2 or not (mentions(value) or is_given(value, written.turns[:place]))
                ):
                    free.add(f"{call.name}.{name}")
    return tuple(sorted(free))


def _tell_shortfall(teacher: Teacher, traces: Batch, tasks: Batch, is_capped: bool) -> None:
    if is_capped:
        cap = teacher.options.max_tokens
        raise RunError(f"--max-tokens {cap} is spent. To go on, raise it and repeat the command.")
    if traces.gave_up:
        raise RunError(
            f"Stopped at {len(traces.kept)} of {traces.wanted} traces, since hardly any more were kept: "
            f"{summary.commonest_reason(traces)}. {teacher.advice()} Or ask for fewer, or give --seeds."
        )
    if tasks.gave_up:
        log.warning("There are only %d held-out tasks: %s.", len(tasks.kept), summary.commonest_reason(tasks))
