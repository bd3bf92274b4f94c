"""The teacher: a journalled policy that counts its tokens and keeps to a cap.

Code that needs it is a generator, `reply = yield Ask(...)`, so that the requests of many conversations make a batch.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tooltune.envs.environment import MODEL, Ask, Asking
from tooltune.envs.questions import json_in, json_request
from tooltune.envs.rollout import in_batches
from tooltune.envs.saved_replies import SavedReplies, is_usable
from tooltune.errors import RunError
from tooltune.inference import adapters
from tooltune.inference.request import PolicySource, Request, Sampling
from tooltune.store.journal import KeyedJournal
from tooltune.trace import Json, Reply, to_messages
from tooltune.utils.files import dumps
from tooltune.utils.progress import shown

T = TypeVar("T")

AT_ONCE = 96
# Of a prompt, for the estimate that keeps a run under its cap. Most text has about four.
_CHARACTERS_PER_TOKEN = 2


class CapReached(Exception):
    """The next request could take the run past `--max-tokens`."""


@dataclass(frozen=True)
class TeacherOptions:
    """`judge` is auto, yes or no. `thinking_tokens` is added to each reply's limit."""

    name: str
    source: PolicySource
    judge: str = "auto"
    max_tokens: int | None = None
    thinking_tokens: int = 0

    @property
    def public_name(self) -> str:
        return adapters.public_name(self.name)


class Teacher(SavedReplies):
    """Saved replies are counted too, so a repeated command has the same totals and the same cap."""

    def __init__(self, options: TeacherOptions, journal: KeyedJournal) -> None:
        super().__init__(options.name, options.source, journal)
        self.options = options
        self.asked = 0
        self.prompt_tokens = 0
        self.new_tokens = 0
        self._cut_off = 0
        self._counted: set[str] = set()

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.new_tokens

    def spending(self) -> str:
        return (
            f"In {self.asked:,} replies, the teacher read {self.prompt_tokens:,} tokens and wrote {self.new_tokens:,}."
        )

    def advice(self) -> str:
        """What to try when little has come of it."""
        if 2 * self._cut_off > self.asked:
            return "Most of its replies were cut off. If it reasons first, pass --thinking-tokens."
        return "Name a stronger teacher."

    def run(self, jobs: Iterable[Asking[T]], at_once: int = AT_ONCE) -> Iterator[tuple[int, T]]:
        """Each job's place and what it returns, as they end."""
        return in_batches((_numbered(*each) for each in enumerate(jobs)), {MODEL: self}, at_once)

    def finish(self, jobs: Iterable[Asking[T]]) -> list[T]:
        """What each job returns, in their order."""
        done = dict(self.run(jobs))
        return [done[number] for number in sorted(done)]

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        roomy = [self._with_room(request) for request in requests]
        # A server keeps few prefixes, so requests that start alike go together.
        waiting = sorted(range(len(roomy)), key=lambda index: roomy[index].turns[0].content)
        while waiting:
            count = self._affordable([roomy[index] for index in waiting])
            part, waiting = waiting[:count], waiting[count:]
            failure = None
            coming = super().replies([roomy[index] for index in part])
            for number, reply in shown(coming, "Asking the teacher", "requests", len(part)):
                if reply.status == "failed" and not (reply.too_long or reply.filtered):
                    failure = reply.text
                else:
                    self._count(roomy[part[number]], reply)
                    yield part[number], reply
            if failure:
                raise RunError(f"The teacher failed ({failure}). Its replies so far are saved, so repeat the command.")

    def _with_room(self, request: Request) -> Request:
        limit = request.sampling.max_new_tokens + self.options.thinking_tokens
        return replace(request, sampling=replace(request.sampling, max_new_tokens=limit))

    def _affordable(self, requests: Sequence[Request]) -> int:
        """How many of the first requests the cap allows."""
        if self.options.max_tokens is None:
            return len(requests)
        left = self.options.max_tokens - self.tokens
        for count, request in enumerate(requests):
            if self.key(request) not in self._counted:
                left -= _characters(request) // _CHARACTERS_PER_TOKEN + request.sampling.max_new_tokens
            if left < 0 and not count:
                raise CapReached
            if left < 0:
                return count
        return len(requests)

    def _count(self, request: Request, reply: Reply) -> None:
        if (key := self.key(request)) in self._counted:
            return
        if is_usable(reply, request):
            self._counted.add(key)
        self.asked += 1
        self._cut_off += reply.status == "cut_off"
        # An endpoint need not say what it spent.
        self.prompt_tokens += reply.prompt_tokens or _characters(request) // 4
        self.new_tokens += reply.new_tokens or len(reply.text) // 4


def _numbered(number: int, job: Asking[T]) -> Asking[tuple[int, T]]:
    return number, (yield from job)


def _characters(request: Request) -> int:
    return len(dumps([to_messages(request.turns), [tool.as_written() for tool in request.tools]]))


def ask(request: Request) -> Asking[Reply]:
    return (yield Ask(MODEL, request))


def ask_for_json(task: str, case: str, schema: Json, sampling: Sampling) -> Asking[Json | None]:
    """None if the teacher gives no object of this schema."""
    return json_in((yield Ask(MODEL, json_request(task, case, schema, sampling))), schema)
