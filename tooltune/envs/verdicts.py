"""What a scorer says of an episode: whether it passed, and if not, where and how it went wrong."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from tooltune.trace import Json, Reply, Turn
from tooltune.utils.files import read_journal

UNTRUE_ANSWER = "untrue answer"
BROKEN_RULE = "broken rule"
TOOLS_DOWN = "tools down"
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
    UNTRUE_ANSWER,
    BROKEN_RULE,
    "skipped action",
    "extra call",
    "loop",
    "tool error",
    "wrong state",
    "missing result",
    "wrong number of turns",
    "tool failure",
    TOOLS_DOWN,
    "too long",
    "cut off",
    "failed",
)


@dataclass(frozen=True)
class Mistake:
    """Where an episode goes wrong. `turn` is the reply's place, and `instead` a right one there, if one is known."""

    kind: str
    detail: str
    turn: int
    instead: Turn | None = None
    # What in that reply is wrong, if not all of it: some of its words, or the call of this number.
    words: str = ""
    call: int | None = None


@dataclass(frozen=True)
class Violation:
    """A rule of the system prompt that the reply at `turn` breaks."""

    rule: str
    turn: int


@dataclass(frozen=True)
class Verdict:
    """`valid` is the benchmark's official verdict, and `strict` is ours. `error` is set whenever `strict` is false."""

    id: str
    category: str
    valid: bool
    strict: bool
    error: str | None
    measures: dict[str, float] = field(default_factory=dict)
    # What went wrong, in words, where the kind of error does not say it all.
    detail: str = ""
    # The first one, in an episode of several steps.
    mistake: Mistake | None = None
    # Of a whole task. Its calls may be right although its answers are not.
    calls_right: bool | None = None
    unwanted_writes: int = 0
    violations: tuple[Violation, ...] = ()
    # What the tools' own check said of their final state, if it said anything.
    state: bool | None = None
    # A judge was asked about it, and gave no verdict that can be read.
    unjudged: bool = False

    def failed(self, mistake: Mistake) -> "Verdict":
        return replace(self, valid=False, strict=False, error=mistake.kind, detail=mistake.detail, mistake=mistake)

    def to_json(self) -> Json:
        row: Json = {
            "id": self.id,
            "category": self.category,
            "valid": self.valid,
            "strict": self.strict,
            "error": self.error,
        }
        if self.calls_right is not None:
            row |= {"calls_right": self.calls_right, "unwanted_writes": self.unwanted_writes}
        if self.state is not None:
            row["state"] = self.state
        optional = {"detail": self.detail, "unjudged": self.unjudged, "violations": list(map(asdict, self.violations))}
        return row | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, row: Json) -> "Verdict":
        return cls(
            **{key: row[key] for key in ("id", "category", "valid", "strict", "error")},
            detail=row.get("detail", ""),
            calls_right=row.get("calls_right"),
            unwanted_writes=row.get("unwanted_writes", 0),
            violations=tuple(Violation(**each) for each in row.get("violations", ())),
            state=row.get("state"),
        )


def read_verdicts(folder: Path) -> list[Verdict]:
    """The verdicts that an evaluation saved in its folder. Of several attempts at a task, that of the first."""
    return [Verdict.from_json(row) for row in read_journal(folder / "verdicts.jsonl") if not row.get("attempt")]


def unusable(reply: Reply) -> str | None:
    """The kind of error of a reply that cannot be right whatever was asked."""
    if reply.status != "ok":
        return reply.status.replace("_", " ")
    return "format" if reply.calls is None else None


def unusable_step(reply: Reply) -> str | None:
    """As `unusable`, in an episode of several steps, which may outgrow the model's context."""
    return "too long" if reply.too_long else unusable(reply)
