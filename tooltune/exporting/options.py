"""The options of `export` and `publish`."""

from dataclasses import dataclass
from pathlib import Path

from tooltune.errors import UsageError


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

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance <= 1:
            raise UsageError("--tolerance is a share. Give 0 to 1.")
        if self.gguf is None and (self.traces or not self.pin_tools or not self.check_runtimes):
            raise UsageError("--traces, --no-pin-tools and --no-runtime-check apply to a GGUF. Add --gguf TYPE.")
