"""What a policy is run against: environments, and the tasks that make them."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from tooltune.envs.items import Benchmark, Item, Judge
from tooltune.envs.verdicts import Verdict
from tooltune.inference.request import Request
from tooltune.trace import Reply, Tool, Turn

T = TypeVar("T")

# The names of policies: the one that is scored, and the one that plays the user.
MODEL = "model"
USER = "user"


@dataclass(frozen=True)
class Ask:
    """A request to a named policy."""

    policy: str
    request: Request


# Code that needs a policy is a generator, `reply = yield Ask(...)`, so that the requests of many episodes make a batch.
Asking = Generator[Ask, Reply, T]
# The turns that follow a reply, such as results or the user's next message. None ends the episode.
Following = tuple[Turn, ...] | None


class Environment(Protocol):
    """Answers a model's replies, and judges them at the end. Each attempt gets a fresh one."""

    tools: tuple[Tool, ...]

    def start(self) -> tuple[Turn, ...]:
        """The conversation up to the model's first reply."""

    def step(self, reply: Reply) -> Following | Asking[Following]:
        """What follows this reply. It may be a generator that asks other policies first."""

    def verdict(self) -> Verdict:
        """Asked once, when the episode is over, also if a limit or a failure cut it short."""

    def close(self) -> None:
        """Ends whatever it has started. It is called last, also if the rollout is given up."""


@dataclass(frozen=True)
class Task:
    """Something to attempt. The `id` is unique among the tasks of a rollout."""

    id: str
    make_environment: Callable[[], Environment]


class SingleStep:
    """A benchmark item as an environment: the true history, one reply, and the benchmark's verdict on it."""

    _reply: Reply

    def __init__(self, item: Item, judge: Judge) -> None:
        self.tools = item.tools
        self._item = item
        self._judge = judge

    def start(self) -> tuple[Turn, ...]:
        return self._item.turns

    def step(self, reply: Reply) -> None:
        self._reply = reply

    def verdict(self) -> Verdict:
        return self._judge(self._item, self._reply)

    def close(self) -> None:
        """It has started nothing."""


def single_step_tasks(benchmark: Benchmark) -> list[Task]:
    return [Task(item.id, partial(SingleStep, item, benchmark.judge)) for item in benchmark.items]
