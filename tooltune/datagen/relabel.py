"""`relabel`: the teacher checks each step of real logs, and keeps, mends or drops it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tooltune.data_prep.pipeline import read_traces
from tooltune.data_prep.sources import resolve
from tooltune.datagen import checks
from tooltune.datagen.assistant import Assistant, course_of, examples_among
from tooltune.datagen.checks import ENOUGH_EXAMPLES, JUDGED_WRONG, UNGROUNDED, Fault
from tooltune.datagen.judging import REQUESTS, answer_fault, tool_lines, trusted_subjects
from tooltune.datagen.outputs import Outputs, beside
from tooltune.datagen.teacher import CapReached, Teacher, TeacherOptions, ask_for_json
from tooltune.datagen.trial import try_teacher
from tooltune.envs.environment import Asking
from tooltune.envs.questions import EVIDENCE, TEXT, object_of, one_of, transcript
from tooltune.envs.scorers.judge import ANSWERS
from tooltune.envs.scorers.steps import value_key
from tooltune.errors import RunError
from tooltune.inference.request import Sampling
from tooltune.reporting.data_tables import data_summary
from tooltune.reporting.tables import show_table
from tooltune.store.journal import KeyedJournal
from tooltune.tools.results import fields
from tooltune.trace import Json, Trace, Turn, as_history, to_messages
from tooltune.utils.files import write_jsonl
from tooltune.utils.progress import shown

AFTER_A_WRONG_CALL = "after_a_wrong_call"

_COMPARE_TASK = (
    f"You compare two next steps of an assistant. {EVIDENCE} A step is right if it does what the user asked, or looks "
    "up what that needs, with the values that the conversation gives, and within the system prompt. Reply with JSON: "
    '{"reason": "one short sentence", "right": "A", "B", "both" or "neither"}.'
)
_COMPARISON = object_of(reason=TEXT, right=one_of("A", "B", "both", "neither"))


@dataclass(frozen=True)
class RelabelJob:
    """The arguments of the command."""

    logs: str
    output: Path
    tools: str | None
    force: bool


@dataclass(frozen=True)
class Change:
    """A logged step that is wrong. It is dropped, unless there is a `mended` one."""

    place: int
    fault: Fault
    mended: Turn | None = None


def relabel(job: RelabelJob, options: TeacherOptions) -> None:
    outputs = Outputs("relabel", [job.output], force=job.force)
    outputs.check(inputs=[job.tools, *(file for source in resolve(job.logs) for file in source.files)])
    traces, report = read_traces(job.logs, job.tools)
    print(data_summary(report))
    with Teacher(options, KeyedJournal(beside(job.output, ".journal"))) as teacher:
        try:
            assistant = try_teacher(teacher, traces, Assistant(_examples(traces)))
            judged = trusted_subjects(teacher)
            reviews = teacher.run(_review(trace, assistant, judged) for trace in traces)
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


def _examples(traces: Sequence[Trace]) -> list[Trace]:
    """Logs that show the teacher how the job is done. Any may be wrong, so they must be usual and pass the checks."""
    usual = Counter(map(course_of, traces))
    return examples_among(
        [
            trace
            for trace in traces
            if usual[course_of(trace)] >= ENOUGH_EXAMPLES
            and len(trace.targets) == sum(turn.role == "assistant" for turn in trace.turns)
            and not any(checks.step_fault(trace.tools, trace.turns[: place + 1]) for place in trace.targets)
        ]
    )


def _review(trace: Trace, assistant: Assistant, judged: Collection[str]) -> Asking[list[Change]]:
    """A preference pair is left as it is."""
    # A log that is its own example would only be copied.
    alike = [each for each in assistant.examples if each is not trace and each.tools == trace.tools]
    assistant = replace(assistant, examples=alike)
    changes: list[Change] = []
    wrong_call = None
    for place in () if trace.rejected else trace.targets:
        if wrong_call is not None and all(turn.role != "user" for turn in trace.turns[wrong_call:place]):
            changes.append(Change(place, Fault(AFTER_A_WRONG_CALL, "it goes on from the result of a wrong call")))
        elif change := (yield from _check(trace, place, assistant, judged)):
            changes.append(change)
            wrong_call = place if trace.turns[place].calls else None
    return changes


def _check(trace: Trace, place: int, assistant: Assistant, judged: Collection[str]) -> Asking[Change | None]:
    """The teacher first takes the step itself, without seeing the log's. A step that it would take too is right."""
    history, logged = trace.turns[:place], trace.turns[place]
    reply = yield from assistant.step(trace.tools, history)
    if reply.status == "failed":
        return Change(place, Fault(checks.REFUSED_PROMPT, reply.text))
    own = None if checks.reply_fault(reply, place) else checks.as_step(reply)
    agrees = own is not None and _calls_of(own) == _calls_of(logged)
    if assistant.uses_menu and own and own.calls:  # It makes one call at a time.
        agrees = _calls_of(own) <= _calls_of(logged)
    if agrees and logged.calls:
        return None
    # A value that the teacher finds too is in the conversation, if only in words.
    vouched = "\n".join(str(value) for _, value in _values_of(logged) & _values_of(own)) if own else ""
    fault = checks.step_fault(trace.tools, (*history, logged), also_given=vouched)
    if own and checks.step_fault(trace.tools, (*history, own), also_given=vouched):
        own = None
    if not fault and logged.has_words and not logged.calls and ANSWERS in judged:
        fault = yield from answer_fault((*history, logged))
        fault = fault if fault and fault.turn is not None else None  # With no verdict, the log stands.
    # A value that seems to come from nowhere may be given in words, so the teacher may speak for it.
    if own and not agrees and REQUESTS in judged and (not fault or fault.reason == UNGROUNDED):
        logged_wins, own_wins, reason = yield from _compare(trace, place, own)
        if logged_wins == 2 or (logged_wins and not fault):
            return None
        return Change(place, fault or Fault(JUDGED_WRONG, reason), own if own_wins == 2 else None)
    if fault is None:
        return None
    # Words in the place of a call, or the reverse, are too large a change to make unjudged.
    return Change(place, fault, own if own and bool(own.calls) == bool(logged.calls) else None)


def _calls_of(step: Turn) -> Counter[object]:
    return Counter(value_key(call.to_json()) for call in step.calls)


def _values_of(step: Turn) -> set[tuple[str, object]]:
    return set(fields([call.arguments for call in step.calls]))


def _compare(trace: Trace, place: int, own: Turn) -> Asking[tuple[int, int, str]]:
    """How often the logged step and the teacher's are found right, and why. Judges favour a place, so both go first."""
    logged = trace.turns[place]
    setting = f"Tools:\n{tool_lines(trace.tools)}\n\nConversation:\n{transcript(trace.turns[:place])}"
    logged_wins, own_wins, reason = 0, 0, ""
    for first, second in ((logged, own), (own, logged)):
        case = f"{setting}\n\nStep A:\n{transcript([first])}\n\nStep B:\n{transcript([second])}"
        found = yield from ask_for_json(_COMPARE_TASK, case, _COMPARISON, Sampling(512))
        logged_is, own_is = ("A", "B") if first is logged else ("B", "A")
        logged_wins += found is None or found["right"] in (logged_is, "both")
        own_wins += found is not None and found["right"] in (own_is, "both")
        reason = reason or (found["reason"] if found else "")
    return logged_wins, own_wins, reason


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
