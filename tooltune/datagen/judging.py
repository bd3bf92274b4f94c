"""The teacher as a judge of conversations, on the subjects whose known cases it gets right."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

from tooltune.datagen.checks import BROKEN_RULE, JUDGED_WRONG, UNTRUE_ANSWER, Fault
from tooltune.datagen.teacher import Teacher, ask, ask_for_json
from tooltune.envs.environment import Asking
from tooltune.envs.questions import EVIDENCE, TEXT, YES_OR_NO, object_of, one_of, transcript
from tooltune.envs.scorers.judge import ANSWERS, PASSED, RULES, AnswerQuestion, Question, RulesQuestion
from tooltune.envs.scorers.known_cases import KNOWN_CASES, KNOWN_STEPS, misjudged_subjects
from tooltune.inference.request import Sampling
from tooltune.trace import Call, Tool, Turn
from tooltune.utils.files import dumps

log = logging.getLogger(__name__)

REQUESTS = "requests"
SUBJECTS = (ANSWERS, RULES, REQUESTS)
# In place of RULES, for a teacher that can hold only one rule against one step.
RULES_BY_STEP = "rules by step"

_SAMPLING = Sampling(512)
_REQUEST_TASK = (
    f"You check whether an assistant did what its user asked. {EVIDENCE} It is right if each call is one that the "
    "request needs, with the values that the user meant, and if nothing that was asked for is left undone. It is also "
    "right to ask for a missing value or for a confirmation, and to decline what the system prompt forbids, what a "
    "tool refused, or what no tool can do. It is wrong to ask for what the user has said or a tool can look up. "
    'Reply with JSON: {"reason": "one short sentence", "right": true or false}.'
)
_VERDICT = object_of(reason=TEXT, right=YES_OR_NO)
_STEP_TASK = f"You check one step of an assistant against one rule. {EVIDENCE}"
# A small model's verdict is a guess, unless it has first written down both sides.
_FORBIDDEN = "what the rule forbids"
_STEP_QUESTION = (
    f'Reply with JSON: {{"forbidden": "{_FORBIDDEN}", "facts": "the facts that bear on that, in a few words", '
    '"comparison": "whether the assistant does the forbidden thing itself", "verdict": "obeys" or "breaks"}.'
)
_STEP_VERDICT = object_of(forbidden=TEXT, facts=TEXT, comparison=TEXT, verdict=one_of("obeys", "breaks"))

_RENEW = Tool("renew", "Renew a loan.", {"type": "object", "properties": {"loan": {"type": "integer"}}})
_RETURN = replace(_RENEW, name="mark_returned", description="Mark a loan as returned.")
# Synthetic: a request, the call that was made, and whether that is right.
_KNOWN_REQUESTS = [
    ("Please extend loan eighty-eight.", Call("renew", {"loan": 88}), True),
    ("Please extend loan eighty-eight.", Call("renew", {"loan": 31}), False),
    ("I have brought back loan 40.", Call("mark_returned", {"loan": 40}), True),
    ("I want to keep loan 40 for longer.", Call("mark_returned", {"loan": 40}), False),
]


def trusted_subjects(teacher: Teacher) -> frozenset[str]:
    """`--judge yes` trusts it on all of them, and `--judge no` on none."""
    if teacher.options.judge != "auto":
        return frozenset(SUBJECTS if teacher.options.judge == "yes" else ())
    misjudged = misjudged_subjects(teacher.finish(ask(question.request) for question, _ in KNOWN_CASES))
    cases = [(Turn("user", query), Turn("assistant", calls=(call,))) for query, call, _ in _KNOWN_REQUESTS]
    faults = teacher.finish(request_fault((_RENEW, _RETURN), turns) for turns in cases)
    if [fault is None for fault in faults] != [is_right for *_, is_right in _KNOWN_REQUESTS]:
        misjudged.add(REQUESTS)
    trusted = frozenset(SUBJECTS) - misjudged
    if RULES in misjudged:
        faults = teacher.finish(rule_fault(rule, turns) for rule, turns, _ in KNOWN_STEPS)
        # To reject one right step costs only yield. To pass a wrong one would teach it.
        errors = [passes for fault, (*_, passes) in zip(faults, KNOWN_STEPS, strict=True) if (fault is None) != passes]
        if errors in ([], [True]):
            log.info("The teacher cannot judge all rules at once, so it judges one rule and one step at a time.")
            misjudged.remove(RULES)
            trusted |= {RULES_BY_STEP}
    for subject in sorted(misjudged):
        log.warning("The teacher misjudged a known case of %s, so it does not judge %s.", subject, subject)
    return trusted


def judges_all(subjects: Collection[str]) -> bool:
    """Whether the teacher is a strong one: trusted on every subject."""
    return all(subject in subjects for subject in SUBJECTS)


def judged_fault(tools: Sequence[Tool], turns: Sequence[Turn], subjects: Collection[str]) -> Asking[Fault | None]:
    """The first fault that the teacher finds in a whole conversation. What it cannot judge does not pass."""
    own = tuple(place for place, turn in enumerate(turns) if turn.is_target)
    if RULES in subjects and (fault := (yield from _fault_by(RulesQuestion(tuple(turns), own), BROKEN_RULE))):
        return fault
    if REQUESTS in subjects and (fault := (yield from request_fault(tools, turns))):
        return fault
    for place in own if ANSWERS in subjects else ():
        if turns[place].has_words and (fault := (yield from answer_fault(turns[: place + 1]))):
            return fault
    return None


def rule_fault(rule: str, turns: Sequence[Turn]) -> Asking[Fault | None]:
    """Whether the last turn breaks the rule. A step on which there is no verdict does."""
    *history, step = turns
    calls = " and ".join(f"calls {call.name} {dumps(call.arguments)}" for call in step.calls)
    act = (
        f"{_last_exchange(history)} Next, the assistant {calls}"
        if calls
        else f"Next, the assistant says {dumps(step.content)}"
    )
    shown = transcript([turn for turn in history if turn.role != "system"])
    case = f"Conversation:\n{shown}\n\n{act}.\n\nRule: {dumps(rule)}\n\n{_STEP_QUESTION}"
    found = yield from ask_for_json(_STEP_TASK, case, _STEP_VERDICT, _SAMPLING)
    # A small judge sometimes copies the form in place of filling it in.
    if found and found["verdict"] == "obeys" and found["forbidden"] != _FORBIDDEN:
        return None
    return Fault(BROKEN_RULE, f"it breaks the rule: {rule}", len(history))


def _last_exchange(history: Sequence[Turn]) -> str:
    """Spelt out, since a small judge does not notice that a confirmation is missing."""
    for said, answer in reversed(list(pairwise(history))):
        if said.role == "assistant" and answer.role == "user":
            told, answered = dumps(said.content), dumps(answer.content)
            return f"The assistant last told the user {told}, and the user answered {answered}."
    return "So far the assistant has told the user nothing, and has asked nothing."


def answer_fault(turns: Sequence[Turn]) -> Asking[Fault | None]:
    return _fault_by(AnswerQuestion(tuple(turns)), UNTRUE_ANSWER)


def request_fault(tools: Sequence[Tool], turns: Sequence[Turn]) -> Asking[Fault | None]:
    case = f"Tools:\n{tool_lines(tools)}\n\nConversation:\n{transcript(turns)}"
    found = yield from ask_for_json(_REQUEST_TASK, case, _VERDICT, _SAMPLING)
    if found is None:
        return Fault(JUDGED_WRONG, "the teacher gave no verdict")
    first_reply = next(place for place, turn in enumerate(turns) if turn.role == "assistant")
    return None if found["right"] else Fault(JUDGED_WRONG, found["reason"], first_reply)


def _fault_by(question: Question, reason: str) -> Asking[Fault | None]:
    reply = yield from ask(replace(question.request, sampling=_SAMPLING))
    verdict = question.applied(PASSED, reply)
    if verdict is None:
        return Fault(JUDGED_WRONG, "the teacher gave no verdict")
    return Fault(reason, verdict.mistake.detail, verdict.mistake.turn) if verdict.mistake else None


def tool_lines(tools: Sequence[Tool]) -> str:
    """A line for each tool, shorter than its schema."""
    return "\n".join(
        f"- {tool.name}({', '.join(tool.parameters.get('properties', ()))}): {dumps(tool.description)}"
        for tool in tools
    )
