"""What Python files and MCP servers have in common when they are started for an attempt."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol, runtime_checkable

from tooltune.tools.executor import Provider
from tooltune.utils.files import digest, file_digest

# The module that runs a Python file.
HOST = "tooltune.tools.host"
# A Python file's function that puts its files and databases back as they were. The flag makes its host run it.
RESET = "_reset"
RESET_FLAG = "--reset"


@runtime_checkable
class Restartable(Protocol):
    # Changes when the tools' code does, or is None if that cannot be seen from here.
    revision: str | None

    def resetting(self) -> Provider:
        """The same tools, which run the file's `_reset()` each time that they start."""


def code_revision(words: Iterable[str], folder: str | Path | None = None) -> str | None:
    """A hash of a command's words, of the scripts among them, and of the scripts of that kind beside those.

    None if it names no script.
    """
    words = list(words)
    named = [Path(folder or ".", word) for word in words if word.endswith((".py", ".js", ".mjs", ".ts"))]
    scripts = {script for path in named if path.is_file() for script in path.parent.glob(f"*{path.suffix}")}
    return digest([words, sorted(file_digest(script) for script in scripts if script.is_file())]) if scripts else None
