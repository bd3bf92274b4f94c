"""Output files of the commands that write data. They replace only what they wrote and nobody has changed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tooltune.errors import UsageError
from tooltune.trace import Json
from tooltune.utils.files import dumps, file_digest, write_jsonl, write_text

_MEND = "Move it, choose another name, or pass --force to replace it."


@dataclass(frozen=True)
class Outputs:
    """A hidden file beside each output holds its hash as it was written.

    The first releases kept no hash. `journal` is saved work from which their output can be made again, so an output
    that has one and no hash is replaced if none of its rows is lost.
    """

    command: str
    paths: Sequence[Path]
    journal: Path | None = None
    force: bool = False

    def check(self, inputs: Iterable[str | Path | None] = ()) -> None:
        """Before any work is done."""
        read = {Path(name).resolve() for name in inputs if name}
        for path in self.paths:
            if path.resolve() in read:
                raise UsageError(f"{path} would replace an input. Choose another name.")
            if path.is_dir():
                raise UsageError(f"{path} is a folder. Name a file to write.")
            if not self._is_free(path) and (_stamp(path).exists() or not (self.journal and self.journal.exists())):
                raise self._refusal(path)

    def write(self, rows_of: dict[Path, Iterable[Json]]) -> None:
        """All of the files, or none if one of them would lose something. It may have been edited during the run."""
        files = {path: list(rows) for path, rows in rows_of.items()}
        for path, rows in files.items():
            if not self._is_free(path) and not _lines(path) <= {dumps(row).encode() for row in rows}:
                raise self._refusal(path, " The work so far is saved.")
        for path, rows in files.items():
            write_jsonl(path, rows)
            if path.is_file():
                write_text(_stamp(path), file_digest(path))

    def _is_free(self, path: Path) -> bool:
        if self.force or not path.is_file() or not path.stat().st_size:
            return True
        return _stamp(path).exists() and _stamp(path).read_text(encoding="utf-8") == file_digest(path)

    def _refusal(self, path: Path, more: str = "") -> UsageError:
        if _stamp(path).exists():
            return UsageError(f"{path} has changed since {self.command} wrote it.{more} {_MEND}")
        return UsageError(f"{path} exists, and {self.command} did not write it as it is.{more} {_MEND}")


def beside(output: Path, suffix: str) -> Path:
    return output.with_name(f"{output.stem}{suffix}")


def rows_in(path: Path) -> int:
    return len(_lines(path)) if path.is_file() else 0


def _lines(path: Path) -> set[bytes]:
    return set(filter(None, path.read_bytes().splitlines()))


def _stamp(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")
