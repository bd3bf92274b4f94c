"""What benchmarks have in common: items, verdicts and kinds of error."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from tooltune.files import digest, read_journal
from tooltune.trace import Json, Reply, Tool, Turn

OWN_TRACES = "own traces"
OWN_TASKS = "own tasks"
# The category of whole tasks.
TASKS = "tasks"

ERROR_KINDS = (
    "format",
    "no call",
    "needless call",
    "wrong tool",
    "wrong number of calls",
    "missing argument",
    "unknown argument",
    "wrong type",
    "wrong number",
    "wrong value",
    "no answer",
    "skipped action",
    "extra call",
    "loop",
    "tool error",
    "wrong state",
    "missing result",
    "wrong number of turns",
    "tool failure",
    "too long",
    "cut off",
    "failed",
)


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


@dataclass(frozen=True)
class Slip:
    """Where an episode goes wrong. `turn` is the reply's place, and `instead` a right one there, if one is known."""

    kind: str
    detail: str
    turn: int
    instead: Turn | None


@dataclass(frozen=True)
class Verdict:
    """`valid` is the official verdict. `error` is set whenever `strict` is false."""

    id: str
    category: str
    valid: bool
    strict: bool
    error: str | None
    measures: dict[str, float] = field(default_factory=dict)
    # What went wrong, in words, where the kind of error does not say it all.
    detail: str = ""
    # The first one, in an episode of several steps.
    slip: Slip | None = None

    def to_json(self) -> Json:
        row: Json = {
            "id": self.id,
            "category": self.category,
            "valid": self.valid,
            "strict": self.strict,
            "error": self.error,
        }
        return row | {"detail": self.detail} if self.detail else row

    @classmethod
    def from_json(cls, row: Json) -> "Verdict":
        return cls(row["id"], row["category"], row["valid"], row["strict"], row["error"], detail=row.get("detail", ""))


def read_verdicts(folder: Path) -> list[Verdict]:
    """The verdicts that an evaluation saved in its folder. Of several attempts at a task, that of the first."""
    return [Verdict.from_json(row) for row in read_journal(folder / "verdicts.jsonl") if not row.get("attempt")]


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


def unusable(reply: Reply) -> str | None:
    """The kind of error of a reply that cannot be right whatever was asked."""
    if reply.status != "ok":
        return reply.status.replace("_", " ")
    return "format" if reply.calls is None else None


def unusable_step(reply: Reply) -> str | None:
    """As `unusable`, in an episode of several steps, which may outgrow the model's context."""
    return "too long" if reply.too_long else unusable(reply)
