"""What is asked of a policy, which is a local model or an endpoint."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from tooltune.formats.grammar import Constraint
from tooltune.trace import Reply, Tool, Turn


@dataclass(frozen=True)
class Sampling:
    """How a reply's tokens are chosen. A temperature of 0 is greedy, and with no seed every draw differs."""

    max_new_tokens: int = 512
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    # Whether a local model that is still thinking at the limit has its thought closed, and as much room again to reply.
    closes_thought: bool = False


@dataclass(frozen=True)
class Request:
    """`tools` may be called. `shown` are listed before them, only for the sake of few-shot examples."""

    tools: tuple[Tool, ...]
    turns: tuple[Turn, ...]
    constraint: Constraint | None = None
    shown: tuple[Tool, ...] = ()
    sampling: Sampling = Sampling()
    # Whether a later request may go on from this one and its reply.
    may_continue: bool = False

    @property
    def listed_tools(self) -> tuple[Tool, ...]:
        return self.shown + self.tools


class Policy(Protocol):
    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        """Each request's index and reply, as they finish. A request that fails gets a reply that says so."""


class PolicySource(Protocol):
    @property
    def collective(self) -> bool:
        """Whether the ranks hold one model between them, so that all must make the same requests at the same time."""

    def open(self) -> AbstractContextManager[Policy]:
        """Loads the model or connects. It is not called if every reply is already saved."""
