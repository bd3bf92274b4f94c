"""Puts questions to the teacher in batches, and keeps every answer, so that none is paid for twice.

Code that needs the teacher is a generator: `text = yield Question(...)`. It reads from top to bottom, and yet the
questions of many conversations are asked together.
"""

import json
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from tooltune.datagen.synthesis.journal import TeacherJournal
from tooltune.errors import RunError
from tooltune.formats.grammar import Constraint
from tooltune.inference.request import Policy, PolicySource, Request, Sampling
from tooltune.schema import violation
from tooltune.store.keys import turns_text
from tooltune.trace import Json, Reply, Turn
from tooltune.utils.files import digest
from tooltune.utils.progress import shown

T = TypeVar("T")

# Jobs under way at once. It shapes the output, so it follows no setting that a user may change on resuming.
_AT_ONCE = 96
# Of a prompt, for the estimate that keeps a run under its cap. Most text has about four.
_CHARACTERS_PER_TOKEN = 2


@dataclass(frozen=True)
class Question:
    """`schema` is that of a JSON object, if one is wanted. Questions that differ in `seed` get a draw each."""

    turns: tuple[Turn, ...]
    most_tokens: int
    temperature: float = 0.0
    seed: int = 0
    schema: Json | None = None


# Is sent the answer to each question that it yields. The answer is empty if the teacher gave no whole one.
Asking = Generator[Question, str, T]


class CapReached(Exception):
    """The next question could take the run past `--max-tokens`."""


def ask_for_value(question: Question) -> Asking[Any]:
    """The `value` of the teacher's JSON object, or None if that is not what the schema asks for."""
    assert question.schema is not None
    text = yield question
    try:
        found, _ = json.JSONDecoder().raw_decode(text, text.index("{"))  # Some endpoints put it in a code block.
    except ValueError:
        return None
    return None if violation(question.schema, found) else found["value"]


class Teacher(ExitStack):
    """The model is loaded only if a question has no saved answer. `thinking_tokens` is added to each reply's limit."""

    def __init__(self, name: str, source: PolicySource, journal: TeacherJournal, cap: int | None, thinking_tokens: int):
        super().__init__()
        self.name = name
        self.prompt_tokens = 0
        self.new_tokens = 0
        self.cut_off = 0
        self.asked = 0
        self._source = source
        self._policy: Policy | None = None
        self._journal = journal
        self._cap = cap
        self._thinking_tokens = thinking_tokens
        self._counted: set[str] = set()

    def advice(self) -> str:
        """A clause for a message that says why little came of a run."""
        if 2 * self.cut_off > self.asked:
            return ", or --thinking-tokens if the teacher reasons first: most of its replies were cut off"
        return ", or a stronger teacher"

    def finish(self, jobs: Iterable[Asking[T]]) -> list[T]:
        """What each job returns, in their order."""
        done = dict(self.run(_numbered(number, job) for number, job in enumerate(jobs)))
        return [done[number] for number in sorted(done)]

    def run(self, jobs: Iterator[Asking[T]]) -> Iterator[T]:
        """What each job returns, as they end. `jobs` is asked for more after each round, even if it had run out."""
        waiting: list[tuple[Asking[T], Question]] = []
        while True:
            while len(waiting) < _AT_ONCE and (job := next(jobs, None)):
                try:
                    waiting.append((job, next(job)))
                except StopIteration as end:
                    yield end.value
            if not waiting:
                return
            answers = self._answers([question for _, question in waiting])
            answered = zip(waiting, answers, strict=False)
            waiting = waiting[len(answers) :]
            for (job, _), answer in answered:
                try:
                    waiting.append((job, job.send(answer)))
                except StopIteration as end:
                    yield end.value

    def _answers(self, questions: list[Question]) -> list[str]:
        """To as many of the first questions as the cap allows."""
        questions = self._affordable(questions)
        keys = [self._key(question) for question in questions]
        new = {key: question for key, question in zip(keys, questions, strict=True) if key not in self._journal}
        if new:
            self._ask(new)
        for key in set(keys) - self._counted:
            self._count(self._journal[key])
        self._counted.update(keys)
        return [self._journal[key]["text"] for key in keys]

    def _key(self, question: Question) -> str:
        """Paid answers are stored under it, so it is spelled out. A new field joins it only where that is set."""
        text = (
            f"Question(turns={turns_text(question.turns)}, most_tokens={question.most_tokens!r}, "
            f"temperature={question.temperature!r}, seed={question.seed!r}, schema={question.schema!r})"
        )
        return digest([self.name, self._thinking_tokens, text])[:24]

    def _affordable(self, questions: list[Question]) -> list[Question]:
        if self._cap is None:
            return questions
        left = self._cap - self.prompt_tokens - self.new_tokens
        for count, question in enumerate(questions):
            characters = sum(len(turn.content) + 20 for turn in question.turns)
            left -= characters // _CHARACTERS_PER_TOKEN + question.most_tokens + self._thinking_tokens
            if left < 0 and not count:
                raise CapReached
            if left < 0:
                return questions[:count]
        return questions

    def _ask(self, questions: dict[str, Question]) -> None:
        if self._policy is None:
            self._policy = self.enter_context(self._source.open())
        keys = list(questions)
        replies = self._policy.replies([self._request(question) for question in questions.values()])
        failure = None
        for index, reply in shown(replies, "Asking the teacher", "questions", len(keys)):
            if reply.status == "failed" and not (reply.too_long or reply.filtered):
                failure = reply.text
            else:
                self._journal.add(keys[index], _saved(reply, questions[keys[index]]))
        if failure:
            raise RunError(f"The teacher failed ({failure}). Its answers so far are saved, so repeat the command.")

    def _request(self, question: Question) -> Request:
        limit = question.most_tokens + self._thinking_tokens
        constraint = Constraint(may_call=False, answer=question.schema) if question.schema else None
        return Request(
            (), question.turns, constraint, sampling=Sampling(limit, question.temperature, 0.95, question.seed)
        )

    def _count(self, saved: Json) -> None:
        self.asked += 1
        self.cut_off += saved["cut_off"]
        self.prompt_tokens += saved["prompt_tokens"]
        self.new_tokens += saved["new_tokens"]


def _numbered(number: int, job: Asking[T]) -> Asking[tuple[int, T]]:
    return number, (yield from job)


def _saved(reply: Reply, question: Question) -> Json:
    text = reply.content or reply.text
    # An endpoint need not say what it spent.
    prompt_tokens = reply.prompt_tokens or sum(len(turn.content) for turn in question.turns) // 4
    return {
        "text": text.strip() if reply.status == "ok" else "",
        "cut_off": reply.status == "cut_off",
        "prompt_tokens": prompt_tokens,
        "new_tokens": reply.new_tokens or len(reply.text) // 4,
    }
