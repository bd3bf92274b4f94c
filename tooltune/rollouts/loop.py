"""The one loop that runs a policy against environments."""

from collections.abc import Container, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import islice

from tooltune.files import digest
from tooltune.formats.grammar import Constraint
from tooltune.generation.request import Policy, Request, Sampling
from tooltune.generation.shots import Shots
from tooltune.rollouts.environments import Task
from tooltune.scoring.items import Verdict
from tooltune.trace import Reply, Trace, Turn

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
    def is_settled(self) -> bool:
        """Not if the policy or the tools broke down, which says nothing of the model. A resume tries it again."""
        if self.ending is Ending.FAILED:
            return self.verdict.error == "too long"
        return self.verdict.error != "tool failure"


@dataclass(frozen=True)
class Prompting:
    """What every request of a rollout gets, besides the environment's tools and turns."""

    sampling: Sampling = Sampling()
    constraint: Constraint | None = None
    shots: Shots | None = None


class Attempt:
    """An episode under way."""

    def __init__(self, task: Task, number: int, max_steps: int) -> None:
        self._task_id = task.id
        self._number = number
        self._max_steps = max_steps
        self.environment = task.make_environment()
        self._turns = self.environment.start()
        self._replies: list[Reply] = []

    def request(self, prompting: Prompting) -> Request:
        sampling = prompting.sampling
        if sampling.seed is not None:
            # A seed for each step, so that attempts differ, and neither ranks nor a resume change a draw.
            place = [sampling.seed, self._task_id, self._number, len(self._replies)]
            sampling = replace(sampling, seed=int(digest(place)[:7], 16))
        tools = self.environment.tools
        request = Request(tools, self._turns, prompting.constraint, sampling=sampling, may_continue=self._max_steps > 1)
        return prompting.shots.add(request) if prompting.shots else request

    def advance(self, reply: Reply) -> Episode | None:
        """Gives the reply to the environment. Returns the episode if that was its last step."""
        self._replies.append(reply)
        following = self.environment.step(reply)
        if reply.status == "failed":
            return self._episode(Ending.FAILED)
        self._turns += (_as_turn(reply), *(following or ()))
        if following is None:
            return self._episode(Ending.DONE)
        if len(self._replies) >= self._max_steps:
            return self._episode(Ending.STEP_LIMIT)
        return None

    def _episode(self, ending: Ending) -> Episode:
        trace = Trace(self._task_id, self.environment.tools, self._turns)
        with closing(self.environment):
            return Episode(trace, self._number, tuple(self._replies), ending, self.environment.verdict())


def _as_turn(reply: Reply) -> Turn:
    """A reply that did not parse stays in the history as its text, and is no target to train on."""
    if reply.calls is None:
        return Turn("assistant", reply.text, weight=0)
    return Turn("assistant", reply.content, reply.calls, reply.thought)


def rollout(
    policy: Policy,
    tasks: Sequence[Task],
    attempts: int,
    max_steps: int,
    prompting: Prompting = Prompting(),  # noqa: B008 (It is frozen.)
    skip: Container[AttemptKey] = (),
    at_once: int | None = None,
) -> Generator[Episode, None, None]:
    """Yields each episode as it ends. They go in lock-step: the next requests of all make one batch for the policy.

    At most `at_once` are under way, since each may hold a server, and its part of the policy's cache.
    """
    keys = [(task, number) for task in tasks for number in range(attempts)]
    waiting = (Attempt(task, number, max_steps) for task, number in keys if (task.id, number) not in skip)
    under_way = list(islice(waiting, at_once))
    try:
        while under_way:
            ended = set()
            for index, reply in policy.replies([attempt.request(prompting) for attempt in under_way]):
                if episode := under_way[index].advance(reply):
                    ended.add(index)
                    yield episode
            under_way = [attempt for index, attempt in enumerate(under_way) if index not in ended]
            under_way += islice(waiting, len(ended))
    finally:
        for attempt in under_way:
            attempt.environment.close()
