"""The one loop that runs a policy against environments."""

from collections.abc import Container, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

from tooltune.envs.environment import MODEL, Ask, Asking, Task
from tooltune.envs.verdicts import TOOLS_DOWN, Verdict
from tooltune.formats.grammar import Constraint
from tooltune.inference.request import Policy, Request, Sampling
from tooltune.inference.shots import Shots
from tooltune.trace import Reply, Trace
from tooltune.utils.files import digest

T = TypeVar("T")

# A task's id, and the number of the attempt at it, from 0.
AttemptKey = tuple[str, int]


class Ending(StrEnum):
    DONE = "done"
    STEP_LIMIT = "step_limit"
    # The policy gave no reply, as when an endpoint is down.
    FAILED = "failed"


@dataclass(frozen=True)
class Episode:
    """One attempt at a task. `trace` is the conversation as it went, under the task's id.

    One that is read back from an `EpisodeJournal` has no `replies`.
    """

    trace: Trace
    attempt: int
    replies: tuple[Reply, ...]
    ending: Ending
    verdict: Verdict

    @property
    def key(self) -> AttemptKey:
        return self.trace.id, self.attempt

    @property
    def is_unanswered(self) -> bool:
        """Whether a request got no reply, although asking again might give one."""
        too_long = self.verdict.error == "too long" or any(reply.too_long for reply in self.replies)
        return (self.ending is Ending.FAILED or self.verdict.error == "failed") and not too_long

    @property
    def is_settled(self) -> bool:
        """Not if a policy or the tools broke down. A resume tries it again."""
        return not self.is_unanswered and self.verdict.error not in ("tool failure", TOOLS_DOWN)


@dataclass(frozen=True)
class Prompting:
    """What every request of a rollout gets, besides the environment's tools and turns."""

    sampling: Sampling = Sampling()
    constraint: Constraint | None = None
    shots: Shots | None = None

    def applied(self, request: Request, place: Sequence[object]) -> Request:
        """Each `place` has a seed of its own, so that attempts differ, and neither ranks nor a resume change a draw."""
        sampling = self.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=int(digest([sampling.seed, *place])[:7], 16))
        request = replace(request, constraint=self.constraint, sampling=sampling)
        return self.shots.add(request) if self.shots else request


def play(task: Task, number: int, max_steps: int, prompting: Prompting) -> Asking[Episode]:
    """One attempt at a task, from start to verdict."""
    with closing(task.make_environment()) as environment:
        turns = environment.start()
        replies: list[Reply] = []
        ending = Ending.STEP_LIMIT
        while len(replies) < max_steps:
            request = Request(environment.tools, turns, may_continue=max_steps > 1)
            reply = yield Ask(MODEL, prompting.applied(request, [task.id, number, len(replies)]))
            replies.append(reply)
            following = environment.step(reply)
            if isinstance(following, Generator):
                following = yield from following
            if reply.status == "failed":
                ending = Ending.FAILED
                break
            turns += (reply.as_turn(), *(following or ()))
            if following is None:
                ending = Ending.DONE
                break
        trace = Trace(task.id, environment.tools, turns)
        return Episode(trace, number, tuple(replies), ending, environment.verdict())


def replay(task: Task, number: int, max_steps: int, replies: Sequence[Reply]) -> Episode | None:
    """The episode in which the policies give these replies, in this order. None if it would need more."""
    with closing(play(task, number, max_steps, Prompting())) as attempt:
        next(attempt)
        try:
            for reply in replies:
                attempt.send(reply)
        except StopIteration as end:
            return end.value
    return None


def rollout(
    policy: Policy,
    tasks: Sequence[Task],
    attempts: int,
    max_steps: int,
    prompting: Prompting = Prompting(),  # noqa: B008 (It is frozen.)
    skip: Container[AttemptKey] = (),
    at_once: int | None = None,
    others: Mapping[str, Policy] | None = None,
) -> Generator[Episode, None, None]:
    """Yields each episode as it ends. They go in lock-step: the next requests of all make one batch for each policy.

    At most `at_once` are under way, since each may hold a server, and its part of the policy's cache. `others` are the
    policies that environments may ask, by name.
    """
    keys = ((task, number) for task in tasks for number in range(attempts) if (task.id, number) not in skip)
    attempts_to_make = (play(*key, max_steps, prompting) for key in keys)
    return in_batches(attempts_to_make, {**(others or {}), MODEL: policy}, at_once)


def in_batches(
    jobs: Iterator[Asking[T]], policies: Mapping[str, Policy], at_once: int | None = None
) -> Generator[T, None, None]:
    """Runs jobs that ask policies in lock-step, and yields what each returns as it ends."""
    under_way: dict[Asking[T], Ask] = {}
    try:
        while True:
            while len(under_way) != at_once and (job := next(jobs, None)):
                try:
                    under_way[job] = next(job)
                except StopIteration as end:
                    yield end.value
            if not under_way:
                return
            # Other policies go first, so that the model's batch is as full as it can be.
            name = next((ask.policy for ask in under_way.values() if ask.policy != MODEL), MODEL)
            yield from _advance(under_way, name, policies[name])
    finally:
        for job in under_way:
            job.close()


def _advance(under_way: dict[Asking[T], Ask], name: str, policy: Policy) -> Iterator[T]:
    """Gives a reply to each job that waits for this policy, and yields what those that end return."""
    waiting = [job for job, ask in under_way.items() if ask.policy == name]
    for index, reply in policy.replies([under_way[job].request for job in waiting]):
        job = waiting[index]
        try:
            under_way[job] = job.send(reply)
        except StopIteration as end:
            del under_way[job]
            yield end.value
