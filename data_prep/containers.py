"""Opens a file by its content: JSON in any layout and encoding, compressed or not, or a table."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tooltune.data_prep import jsonstream, tables
from tooltune.data_prep.jsonstream import Entry
from tooltune.errors import UsageError
from tooltune.messages.faults import Dropped

READ_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".xz", ".bz2")

_ARCHIVE_NAME = re.compile(r".*\.(zip|7z|rar|tar|tgz|tar\.\w+)", re.IGNORECASE)
_TABLE_NAME = re.compile(r".*\.[ct]sv(\.(gz|zst|xz|bz2))?", re.IGNORECASE)
_ARCHIVES = {b"PK\x03\x04": "zip", b"7z\xbc\xaf": "7z", b"Rar!": "rar"}
_TAR_MARK = slice(257, 262)


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow as pa

    return pa.input_stream(path, compression="zstd")


_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}


class _UntilCut(io.RawIOBase):
    """Ends quietly where compressed data is cut, so that the records before the cut are still read."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        # `read1` gives what there is. `read` would lose it to the error.
        self._read = stream.read1 if isinstance(stream, io.BufferedIOBase) else stream.read
        self.cut = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = b"" if self.cut else self._read(min(len(buffer), 2**16))
        except (EOFError, OSError, zlib.error, lzma.LZMAError):
            self.cut = True
            return 0
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._stream.close()
        super().close()


def is_archive_name(name: str) -> bool:
    return bool(_ARCHIVE_NAME.fullmatch(name))


def _open_bytes(path: Path) -> io.BufferedReader:
    with path.open("rb") as file:
        start = file.read(6)
    for mark, decompressor in _DECOMPRESSORS.items():
        if start.startswith(mark):
            return io.BufferedReader(_UntilCut(decompressor(path)))
    return path.open("rb")


def _start_of(path: Path) -> bytes:
    """The first bytes, after decompressing. An archive of several files is refused."""
    with _open_bytes(path) as file:
        start = file.read(512)
    kind = "tar" if start[_TAR_MARK] == b"ustar" and b"\0" in start[:257] else _ARCHIVES.get(start[:4])
    if kind and path.suffix.lower() in (".xlsx", ".ods"):
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV, and name that.")
    if kind:
        raise UsageError(f"{path} is a {kind} archive. Unpack it, and name the folder.")
    return start


def open_text(path: Path, newline: str | None = None) -> io.TextIOWrapper:
    """Decompressed, and in the encoding that JSON itself would be read in. Bytes that do not decode are kept."""
    encoding = json.detect_encoding(_start_of(path)[:4])
    return io.TextIOWrapper(_open_bytes(path), encoding=encoding, errors="surrogateescape", newline=newline)


def entries(
    path: Path, is_record: Callable[[Any], bool], skips: Callable[[str], bool] = lambda keys: False
) -> Iterator[Entry]:
    """Each record of a file. `skips` is given the keys that a record stands under, and may leave it out."""
    start = _start_of(path)
    if start.startswith(tables.ARROW_STARTS):
        yield from tables.arrow_entries(path, start)
        return
    try:
        yield from _text_entries(path, is_record, skips)
    except UnicodeError as error:
        yield "end", None, Dropped("cut_off_file", f"the text breaks off: {error}")
    except jsonstream.LostPlace as lost:
        raise UsageError(
            f"{path}, {lost}. The records after it cannot be told apart. Mend the quotes and brackets there."
        ) from lost


def _text_entries(path: Path, is_record: Callable[[Any], bool], skips: Callable[[str], bool]) -> Iterator[Entry]:
    with open_text(path) as file:
        is_table = bool(_TABLE_NAME.fullmatch(path.name)) and not file.read(100).lstrip().startswith(("{", "["))
    with open_text(path) as file:
        is_lines = not is_table and jsonstream.is_json_lines(file)
    with open_text(path, newline="" if is_table else None) as file:
        if is_table:
            found = tables.csv_entries(path, file)
        else:
            found = jsonstream.read_lines(file) if is_lines else iter(jsonstream.Document(file, is_record, skips))
        last: Dropped | None = None
        for position, value, last in found:
            yield position, value, last
        stream = getattr(file.buffer, "raw", None)
        if isinstance(stream, _UntilCut) and stream.cut and not (last and last.reason == "cut_off_file"):
            yield "end", None, Dropped("cut_off_file", "the compressed data is cut off or damaged")
