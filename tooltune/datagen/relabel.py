"""`relabel`: the teacher checks each step of real logs, and keeps, mends or drops it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tooltune.data_prep.pipeline import read_traces
from tooltune.data_prep.sources import resolve
from tooltune.datagen.assistant import Assistant
from tooltune.datagen.judging import trusted_subjects
from tooltune.datagen.outputs import Outputs, beside
from tooltune.datagen.precedents import Precedents
from tooltune.datagen.review import Change, Reviewer
from tooltune.datagen.teacher import CapReached, Teacher, TeacherOptions
from tooltune.datagen.trial import try_teacher
from tooltune.errors import RunError
from tooltune.reporting.data_tables import data_summary
from tooltune.reporting.tables import show_table
from tooltune.store.journal import KeyedJournal
from tooltune.trace import Json, Trace, as_history, to_messages
from tooltune.utils.files import write_jsonl
from tooltune.utils.progress import shown


@dataclass(frozen=True)
class RelabelJob:
    """The arguments of the command."""

    logs: str
    output: Path
    tools: str | None
    force: bool


def relabel(job: RelabelJob, options: TeacherOptions) -> None:
    outputs = Outputs("relabel", [job.output], force=job.force)
    outputs.check(inputs=[job.tools, *(file for source in resolve(job.logs) for file in source.files)])
    traces, report = read_traces(job.logs, job.tools)
    print(data_summary(report))
    precedents = Precedents(traces)
    with Teacher(options, KeyedJournal(beside(job.output, ".journal"))) as teacher:
        try:
            assistant = try_teacher(teacher, traces, Assistant(precedents.usual))
            reviews = teacher.run(map(Reviewer(assistant, precedents, trusted_subjects(teacher)).review, traces))
            changes = dict(shown(reviews, "Relabelling", "traces", len(traces)))
        except CapReached:
            raise RunError(
                f"--max-tokens {options.max_tokens} is spent. To go on, raise it and repeat the command."
            ) from None
    reviewed = [(trace, changes[number]) for number, trace in enumerate(traces)]
    written = [each for trace, found in reviewed for each in _applied(trace, found, options.public_name)]
    outputs.write({job.output: map(Trace.to_json, written)})
    rejects = beside(job.output, ".rejects.jsonl")
    write_jsonl(rejects, (_reject(trace, change) for trace, found in reviewed for change in found))
    _show(sum(len(trace.targets) for trace in traces), [change for found in changes.values() for change in found])
    print(f"Wrote {len(written)} traces to {job.output}. Each changed step is in {rejects}, with its reason.")
    print(teacher.spending())


def _applied(trace: Trace, changes: Sequence[Change], teacher: str) -> Iterator[Trace]:
    """The log with its wrong steps as history, and for each mended step a trace that ends with it.

    What follows a wrong step in the log belongs to that step, so the mended one cannot take its place there.
    """
    wrong = {change.place for change in changes}
    turns = tuple(replace(turn, weight=0) if place in wrong else turn for place, turn in enumerate(trace.turns))
    if kept := [place for place in trace.targets if place not in wrong]:
        yield replace(trace, turns=turns if kept[-1] == trace.targets[-1] else turns[: kept[-1] + 1])
    for change in changes:
        if change.mended:
            mended = (*as_history(trace.turns[: change.place]), change.mended)
            mark = {"teacher": teacher, "kind": "mended step", "simulated_results": []}
            yield replace(trace, id=f"{trace.id}#{change.place}-mended", turns=mended, synthetic=mark)


def _reject(trace: Trace, change: Change) -> Json:
    facts = {"id": trace.id, "turn": change.place, "reason": change.fault.reason, "detail": change.fault.detail}
    mended = to_messages([change.mended])[0] if change.mended else None
    return facts | {"messages": to_messages(trace.turns[: change.place + 1]), "mended": mended}


def _show(steps: int, changes: Sequence[Change]) -> None:
    counts = Counter((change.fault.reason, change.mended is not None) for change in changes)
    mended = sum(change.mended is not None for change in changes)
    print(f"Of {steps} steps, {steps - len(changes)} are kept, {mended} mended and {len(changes) - mended} dropped.")
    if reasons := sorted({reason for reason, _ in counts}):
        rows = [[reason, counts[reason, True], counts[reason, False]] for reason in reasons]
        show_table("Changed steps", ["reason", "mended", "dropped"], rows)
