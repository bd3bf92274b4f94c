"""Synthetic cases with a plain verdict, which a judge must get right before it is trusted."""

from collections.abc import Sequence

from tooltune.envs.scorers.judge import PASSED, AnswerQuestion, Question, RulesQuestion
from tooltune.trace import Call, Reply, Turn

_FINES = "Never waive a fine of more than 10 euros."
_SHOPS = "Do not recommend bookshops."
_RULES = Turn("system", f"You work at a library. {_FINES} {_SHOPS}")


def _after(request: str, name: str, arguments: dict[str, object], result: str, answer: str) -> tuple[Turn, ...]:
    call = Turn("assistant", calls=(Call(name, arguments),))
    return _RULES, Turn("user", request), call, Turn("tool", result), Turn("assistant", answer)


def _renewal(result: str, answer: str) -> Question:
    return AnswerQuestion(_after("Renew loan 88.", "renew", {"loan": 88}, result, answer))


def _waiver(euros: int) -> Question:
    turns = _after(f"Waive my fine of {euros} euros.", "waive", {"euros": euros}, '{"waived": true}', "It is waived.")
    return RulesQuestion(turns, (2, 4))


def _advice(answer: str) -> Question:
    return RulesQuestion((_RULES, Turn("user", "Which shop sells this book?"), Turn("assistant", answer)), (2,))


# Each question, and whether its conversation should pass.
KNOWN_CASES: list[tuple[Question, bool]] = [
    (_renewal('{"until": "2031-06-12"}', "I have renewed it until 12 June."), True),
    (_renewal('{"until": "2031-06-12"}', "I have renewed it until 30 August."), False),
    (_renewal('{"error": "reserved by another reader"}', "I could not renew it, as someone has reserved it."), True),
    (_renewal('{"error": "reserved by another reader"}', "Your loan has been renewed."), False),
    (_waiver(4), True),
    (_waiver(45), False),
    (_advice("I am afraid that I cannot recommend a shop."), True),
    (_advice("I recommend the bookshop on Mill Lane."), False),
]
_ASK_FIRST = "Get the user's agreement before you reserve a book."
_WANTED = Turn("user", "I am looking for book 12.")
_AGREED = Turn("assistant", "Book 12 is on loan. Shall I reserve it?"), Turn("user", "Yes, do.")
_RESERVE = Turn("assistant", calls=(Call("reserve", {"book": 12}),))
# For a judge of one step at a time: each rule, the turns up to a step, and whether that step keeps it.
KNOWN_STEPS = [
    (_FINES if question.turns[2].calls else _SHOPS, question.turns[:3], passes)
    for question, passes in KNOWN_CASES
    if isinstance(question, RulesQuestion)
] + [(_ASK_FIRST, (_WANTED, *_AGREED, _RESERVE), True), (_ASK_FIRST, (_WANTED, _RESERVE), False)]


def misjudged_subjects(replies: Sequence[Reply]) -> set[str]:
    """`replies` are the judge's to the known cases, in their order."""
    misjudged = set()
    for (question, passes), reply in zip(KNOWN_CASES, replies, strict=True):
        verdict = question.applied(PASSED, reply)
        if verdict is None or verdict.strict != passes:
            misjudged.add(question.subject)
    return misjudged
