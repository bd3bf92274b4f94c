"""Synthetic cases with a plain verdict, which a judge must get right before it is trusted."""

from collections.abc import Sequence

from tooltune.envs.scorers.judge import PASSED, AnswerQuestion, Question, RulesQuestion
from tooltune.trace import Call, Reply, Turn

_RULES = Turn("system", "You work at a library. Never waive a fine of more than 10 euros. Do not recommend bookshops.")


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


def misjudged_subjects(replies: Sequence[Reply]) -> set[str]:
    """`replies` are the judge's to the known cases, in their order."""
    misjudged = set()
    for (question, passes), reply in zip(KNOWN_CASES, replies, strict=True):
        verdict = question.applied(PASSED, reply)
        if verdict is None or verdict.strict != passes:
            misjudged.add(question.subject)
    return misjudged
