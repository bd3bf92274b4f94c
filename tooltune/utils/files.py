"""Atomic writes, hashes and the cache folder."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tooltune.errors import UsageError


def dumps(value: object) -> str:
    """JSON on one line, with no escapes for letters outside ASCII."""
    return json.dumps(value, ensure_ascii=False)


def digest(value: object) -> str:
    """The SHA-256 of the value's JSON. Other objects count by their `str`, so keep them out of stored keys."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tooltune"
    return Path(os.environ.get("TOOLTUNE_CACHE") or default)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.partial")


@contextmanager
def atomic_file(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """The file appears whole when the block ends, or not at all."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file to write.")
    encoding = None if "b" in mode else "utf-8"
    if path.exists() and not path.is_file():  # A pipe or /dev/null must not be replaced.
        with path.open(mode, encoding=encoding) as file:
            yield file
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _beside(path)
    try:
        with partial.open(mode, encoding=encoding) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that takes the place of `path` when the block ends."""
    partial = _beside(path.absolute())
    partial.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        replace_folder(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def replace_folder(new: Path, path: Path) -> None:
    """Puts `new` in the place of `path`, by two renames."""
    old = path.absolute().with_name(f".{path.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if path.exists():
        path.rename(old)
    new.rename(path)
    shutil.rmtree(old, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def write_jsonl(path: Path, rows: Iterable[object]) -> None:
    with atomic_file(path) as file:
        file.writelines(dumps(row) + "\n" for row in rows)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}. Restore it from a copy.") from error


def read_journal(path: Path) -> list[Any]:
    """The rows of a JSON Lines file of our own, less a last line that a kill left unfinished."""
    if not path.exists():
        return []
    *whole_lines, _unfinished = path.read_bytes().split(b"\n")
    try:
        return [json.loads(line) for line in whole_lines]
    except ValueError as error:
        raise UsageError(f"{path} has a damaged line: {error}. Restore the file, or delete it.") from error


def append_journal(path: Path, rows: Iterable[object]) -> None:
    """Adds rows to a JSON Lines file. `read_journal` gets over a kill in the middle."""
    with path.open("a", encoding="utf-8") as file:
        file.writelines(dumps(row) + "\n" for row in rows)
