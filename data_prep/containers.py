"""Opens a file by its content: JSON in any layout and encoding, compressed or not, or a table."""

import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tooltune.data_prep import json_files, tables
from tooltune.data_prep.json_files import Entry, IsRecord
from tooltune.errors import UsageError, first_line
from tooltune.messages.faults import Dropped

READ_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".xz", ".bz2")

_ARCHIVE_NAME = re.compile(r".*\.(zip|7z|rar|tar|tgz|tar\.\w+)", re.IGNORECASE)
_TABLE_NAME = re.compile(r".*\.[ct]sv(\.(gz|zst|xz|bz2))?", re.IGNORECASE)
_ARCHIVES = {b"PK\x03\x04": "zip", b"7z\xbc\xaf": "7z", b"Rar!": "rar"}
_TAR_MARK = slice(257, 262)
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\x00": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_SAVE_AS = {
    **dict.fromkeys((".xlsx", ".ods"), "is a spreadsheet. Save it as CSV, and name that."),
    ".eval": "is a packed Inspect log. Run `inspect log convert --to json` on it, and name the result.",
}


class _Damaged(UsageError):
    """Compressed data breaks off."""


def is_archive_name(name: str) -> bool:
    return bool(_ARCHIVE_NAME.fullmatch(name))


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        kind = next((kind for mark, kind in _COMPRESSIONS.items() if file.peek(6).startswith(mark)), None)
        if kind is None:
            yield file
            return
        from fsspec.compression import compr  # It takes as long to import as a small file takes to convert.
        from zstandard import ZstdError

        try:
            yield compr[kind](file, mode="rb")
        except (EOFError, OSError, zlib.error, lzma.LZMAError, ZstdError) as error:
            raise _Damaged(f"{path} is cut off or damaged ({first_line(error)}). Copy it again.") from error


def _start_of(path: Path) -> bytes:
    """The first bytes, after decompressing. An archive of several files is refused."""
    with _open_bytes(path) as file:
        start = file.read(512)
    kind = "tar" if start[_TAR_MARK] == b"ustar" and b"\0" in start[:257] else _ARCHIVES.get(start[:4])
    if kind:
        advice = _SAVE_AS.get(path.suffix.lower(), f"is a {kind} archive. Unpack it, and name the folder.")
        raise UsageError(f"{path} {advice}")
    return start


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[IO[str]]:
    """Decompressed, and in the encoding that JSON itself would be read in. Bytes that do not decode are kept."""
    encoding = json.detect_encoding(_start_of(path)[:4])
    with _open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding=encoding, errors="surrogateescape", newline=newline)
        except UnicodeError as error:
            raise UsageError(f"{path} is cut off, or is not {encoding} throughout. Save it as UTF-8.") from error


def entries(
    path: Path, is_record: IsRecord, skips: Callable[[str, Any], bool] = lambda keys, record: False
) -> Iterator[Entry]:
    """Each record of a file. `skips` is given the keys above a record and the record, and may leave it out."""
    start = _start_of(path)
    if start.startswith(tables.ARROW_STARTS):
        yield from (entry for entry in tables.arrow_entries(path, start) if entry[2] or not skips("", entry[1]))
        return
    count = 0
    try:
        for entry in _text_entries(path, is_record, skips):
            count += 1
            yield entry
    except _Damaged:
        if not count:
            raise
        yield "end", None, Dropped("cut_off_file", "the compressed data is cut off or damaged")


def _text_entries(path: Path, is_record: IsRecord, skips: Callable[[str, Any], bool]) -> Iterator[Entry]:
    with open_text(path) as file:
        is_table = bool(_TABLE_NAME.fullmatch(path.name)) and not file.read(100).lstrip().startswith(("{", "["))
    with open_text(path) as file:
        is_lines = not is_table and json_files.is_json_lines(file)
    with open_text(path, newline="" if is_table else None) as file:
        if not is_table and not is_lines:
            yield from _document(path, file, is_record, skips)
            return
        found = tables.csv_entries(path, file, is_record) if is_table else json_files.read_lines(file)
        yield from (entry for entry in found if entry[2] or not skips("", entry[1]))


def _document(path: Path, file: IO[str], is_record: IsRecord, skips: Callable[[str, Any], bool]) -> Iterator[Entry]:
    try:
        yield from json_files.Document(file, is_record, skips)
    except json_files.BrokenDocument as broken:
        with open_text(path) as again:
            where = json_files.fault_in(again)
        raise UsageError(f"{path} is not valid JSON{broken}, at {where}. Mend it there.") from None
