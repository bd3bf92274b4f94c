"""The options of `export` and `publish`."""

from dataclasses import dataclass
from pathlib import Path

from tooltune.errors import UsageError

MAX_TASKS = 10


@dataclass(frozen=True)
class Options:
    """Each is a flag of `export`, which docs/shipping.md describes."""

    merge: bool = False
    tolerance: float | None = None
    base_model: str | None = None
    trust_remote_code: bool = False
    gguf: str | None = None
    traces: str | Path | None = None
    pin_tools: bool = True
    check_runtimes: bool = True
    max_tasks: int = MAX_TASKS

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance <= 1:
            raise UsageError("--tolerance is a share. Give 0 to 1.")
        if self.max_tasks < 0:
            raise UsageError("--max-tasks is a count. Give 0 or more.")
        if self.gguf is None and (not self.pin_tools or not self.check_runtimes):
            raise UsageError("--no-pin-tools and --no-runtime-check apply to a GGUF. Add --gguf TYPE.")
