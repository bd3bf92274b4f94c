"""Opens a file by its content: JSON in any layout and encoding, gzip, Parquet or Arrow."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tooltune.data_prep import jsonstream, literals
from tooltune.data_prep.jsonstream import Entry
from tooltune.data_prep.ledger import BadRecord, Dropped
from tooltune.errors import first_line

# Set on a row from which nulls were removed, so that the change is counted.
NULLS_REMOVED = "__nulls_removed__"


class _Gzip(gzip.GzipFile):
    """Ends quietly where the archive is cut, so that the records before the cut are still read."""

    cut = False

    def read(self, size: int | None = -1) -> bytes:
        return self.read1(size or -1)

    def read1(self, size: int = -1) -> bytes:
        try:
            return super().read1(size)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.cut = True
            return b""


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(6)


def open_text(path: Path) -> io.TextIOWrapper:
    binary: IO[bytes] = _Gzip(path) if _magic(path).startswith(b"\x1f\x8b") else path.open("rb")  # type: ignore[assignment]
    encoding = json.detect_encoding(binary.read(4))
    binary.seek(0)
    return io.TextIOWrapper(binary, encoding=encoding, errors="surrogateescape")


def entries(path: Path, is_record: Callable[[Any], bool]) -> Iterator[Entry]:
    if _magic(path).startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        yield from _table(path)
        return
    try:
        with open_text(path) as file:
            lines = jsonstream.is_json_lines(file)
        with open_text(path) as file:
            last: Dropped | None = None
            for position, value, last in jsonstream.read_lines(file) if lines else jsonstream.Document(file, is_record):
                yield position, value, last
            if getattr(file.buffer, "cut", False) and not (last and last.reason == "cut_off_file"):
                yield "end", None, Dropped("cut_off_file", "the gzip archive is cut off or damaged")
    except UnicodeError as error:
        yield "end", None, Dropped("cut_off_file", f"the text breaks off: {error}")


def _table(path: Path) -> Iterator[Entry]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        if _magic(path).startswith(b"PAR1"):
            batches = pq.ParquetFile(path).iter_batches(batch_size=256)
        elif _magic(path) == b"ARROW1":
            batches = pa.ipc.open_file(pa.memory_map(str(path))).read_all().to_batches()
        else:
            batches = pa.ipc.open_stream(pa.memory_map(str(path)))
        for batch in batches:
            for row in batch.to_pylist():
                number += 1
                yield f"row {number}", *_row(row, pa.struct(batch.schema))
    except (pa.ArrowException, OSError) as error:
        yield f"row {number + 1}", None, Dropped("cut_off_file", first_line(error))


def _row(row: Any, kind: Any) -> tuple[Any, Dropped | None]:
    removed: list[str] = []
    try:
        value = literals.check_value(_from_arrow(row, kind, removed))
    except BadRecord as bad:
        return row, bad.dropped
    except (ValueError, RecursionError) as error:
        return row, Dropped("invalid_json", first_line(error))
    return (value | {NULLS_REMOVED: True} if removed else value), None


def _from_arrow(value: Any, kind: Any, removed: list[str]) -> Any:
    """A struct column gives every row the keys of all the others, as nulls. Those are taken out again."""
    if isinstance(value, dict):
        removed += [key for key, item in value.items() if item is None]
        return {
            key: _from_arrow(item, kind.field(key).type, removed) for key, item in value.items() if item is not None
        }
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: _from_arrow(item, kind.item_type, removed) for key, item in value}
    if isinstance(value, list):
        return [_from_arrow(item, kind.value_type, removed) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    return value
