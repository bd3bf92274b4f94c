"""Benchmarks of single steps, and fixed samples of their items."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from tooltune.envs.verdicts import Verdict
from tooltune.trace import Json, Reply, Tool, Turn
from tooltune.utils.files import digest

OWN_TRACES = "own traces"
OWN_TASKS = "own tasks"
# The category of whole tasks.
TASKS = "tasks"


@dataclass(frozen=True)
class Item:
    """`tools` and `turns` are what the model sees. `functions` and `expected` are what the checker reads."""

    id: str
    category: str
    tools: tuple[Tool, ...]
    turns: tuple[Turn, ...]
    expected: Any = None
    functions: list[Json] = field(default_factory=list)
    # Where no call is expected: whether "no tool fits" is wrong too.
    needs_words: bool = False

    @property
    def question(self) -> str:
        return next((turn.content for turn in reversed(self.turns) if turn.role == "user"), "")


Judge = Callable[[Item, Reply], Verdict]


@dataclass(frozen=True)
class Benchmark:
    """Items of one step each. `sampled` says that they are only a part of the split."""

    name: str
    split: str
    items: list[Item]
    judge: Judge
    sampled: bool = False

    @property
    def is_own(self) -> bool:
        """Whether the items are steps of the user's own traces."""
        return self.name == OWN_TRACES


class _Named(Protocol):
    @property
    def id(self) -> str: ...


Named = TypeVar("Named", bound=_Named)


def fixed_sample(items: list[Named], limit: int | None) -> list[Named]:
    """By the hash of the id, so that the sample never changes and a larger one holds the smaller."""
    chosen = set(sorted((item.id for item in items), key=digest)[:limit])
    return [item for item in items if item.id in chosen]
