"""Whether a logged step is right, by the fixed checks and by the step that the teacher takes in its place."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tooltune.datagen import checks
from tooltune.datagen.assistant import Assistant
from tooltune.datagen.checks import JUDGED_WRONG, UNGROUNDED, Fault
from tooltune.datagen.judging import REQUESTS, answer_fault, judges_all, tool_lines
from tooltune.datagen.precedents import Precedents, others
from tooltune.datagen.teacher import ask_for_json
from tooltune.envs.environment import Asking
from tooltune.envs.questions import EVIDENCE, TEXT, object_of, one_of, transcript
from tooltune.envs.scorers.judge import ANSWERS
from tooltune.envs.scorers.steps import value_key
from tooltune.inference.request import Sampling
from tooltune.tools.results import fields
from tooltune.trace import Reply, Trace, Turn

AFTER_A_WRONG_CALL = "after_a_wrong_call"

_COMPARE_TASK = (
    f"You compare two next steps of an assistant. {EVIDENCE} A step is right if it does what the user asked, or looks "
    "up what that needs, with the values that the conversation gives, and within the system prompt. Reply with JSON: "
    '{"reason": "one short sentence", "right": "A", "B", "both" or "neither"}.'
)
_COMPARISON = object_of(reason=TEXT, right=one_of("A", "B", "both", "neither"))


@dataclass(frozen=True)
class Change:
    """A logged step that is wrong. It is dropped, unless there is a `mended` one."""

    place: int
    fault: Fault
    mended: Turn | None = None


@dataclass(frozen=True)
class Reviewer:
    """The teacher with what it is shown, and the subjects that it may judge."""

    assistant: Assistant
    precedents: Precedents
    judged: Collection[str]

    def review(self, trace: Trace) -> Asking[list[Change]]:
        """A preference pair is left as it is."""
        changes: list[Change] = []
        wrong_call = None
        for place in () if trace.rejected else trace.targets:
            if wrong_call is not None and all(turn.role != "user" for turn in trace.turns[wrong_call:place]):
                changes.append(Change(place, Fault(AFTER_A_WRONG_CALL, "it goes on from the result of a wrong call")))
            elif change := (yield from self._check(trace, place)):
                changes.append(change)
                wrong_call = place if trace.turns[place].calls else None
        return changes

    def _check(self, trace: Trace, place: int) -> Asking[Change | None]:
        """The teacher first takes the step itself, without seeing the log's. A step that it takes too is right."""
        history, logged = trace.turns[:place], trace.turns[place]
        reply = yield from self._step(trace, place, others(self.assistant.examples, trace))
        if reply.status == "failed":
            return Change(place, Fault(checks.REFUSED_PROMPT, reply.text))
        own = _step_in(reply)
        # It may differ only because it has not seen how this team does such a thing.
        similar = [] if self._agree(own, logged) else self.precedents.like(trace, place)
        if similar and self._agree(second := _step_in((yield from self._step(trace, place, similar))), logged):
            own = second
        if own and logged.calls and _calls_of(own) == _calls_of(logged):
            return None
        # A value that the teacher finds too is in the conversation, if only in words.
        vouched = "\n".join(str(value) for _, value in _values_of(logged) & _values_of(own)) if own else ""
        fault = checks.step_fault(trace.tools, (*history, logged), self.precedents.copied, vouched)
        if own and checks.step_fault(trace.tools, (*history, own), self.precedents.copied, vouched):
            own = None
        if not fault and logged.has_words and not logged.calls and ANSWERS in self.judged:
            fault = yield from answer_fault((*history, logged))
            fault = fault if fault and fault.turn is not None else None  # With no verdict, the log stands.
        # A value that seems to come from nowhere may be given in words, so the teacher may speak for it.
        is_open = not fault or fault.reason == UNGROUNDED
        if own and not self._agree(own, logged) and REQUESTS in self.judged and is_open:
            return (yield from self._settle(trace, place, own, fault, saw_similar=bool(similar)))
        return Change(place, fault, own if own and _alike(own, logged) else None) if fault else None

    def _settle(
        self, trace: Trace, place: int, own: Turn, fault: Fault | None, saw_similar: bool
    ) -> Asking[Change | None]:
        """Between the logged step and the teacher's."""
        logged = trace.turns[place]
        logged_wins, own_wins, reason = yield from _compare(trace, place, own)
        stands = logged_wins == 2 or (logged_wins == 1 and not fault)
        is_strong = judges_all(self.judged)
        if stands and not is_strong and own_wins >= logged_wins:
            # A weak judge finds both right where it would never take the logged step. Dropping one costs little.
            other_tools = _tools_of(own) - _tools_of(logged) if logged.calls and saw_similar else set()
            stands = not (fault or other_tools)
            reason = f"the teacher calls {', '.join(sorted(other_tools))} instead"
        if stands:
            return None
        mends = own_wins == 2 and (is_strong or (not logged_wins and _alike(own, logged)))
        return Change(place, fault or Fault(JUDGED_WRONG, reason), own if mends else None)

    def _step(self, trace: Trace, place: int, examples: Sequence[Trace]) -> Asking[Reply]:
        return replace(self.assistant, examples=examples).step(trace.tools, trace.turns[:place])

    def _agree(self, own: Turn | None, logged: Turn) -> bool:
        if own and own.calls and self.assistant.uses_menu:  # It makes one call at a time.
            return _calls_of(own) <= _calls_of(logged)
        return own is not None and _calls_of(own) == _calls_of(logged)


def _alike(own: Turn, logged: Turn) -> bool:
    """Words in the place of a call, the reverse, or a part of the calls, are a mend for a strong judge alone."""
    return len(own.calls) == len(logged.calls)


def _step_in(reply: Reply) -> Turn | None:
    return None if checks.reply_fault(reply, 0) else checks.as_step(reply)


def _tools_of(step: Turn) -> set[str]:
    return {call.name for call in step.calls}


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
