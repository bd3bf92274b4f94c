"""Reads the rows of a table: Parquet, Arrow, CSV or TSV."""

import csv
import json
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tooltune.data_prep.json_files import Entry, IsRecord, check_encoding
from tooltune.errors import UsageError, first_line
from tooltune.messages import literals
from tooltune.messages.faults import BadRecord, Dropped

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)

# Set on a row from which nulls were removed, so that the change is counted. It lists those that were arguments.
NULLS_REMOVED = "__nulls_removed__"
_ARGUMENT_KEYS = ("arguments", "args", "input")
_MAX_TITLE_LINES = 10
_COLUMN_NAME = re.compile(r"[^\W\d][\w.]*")

_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
ARROW_STARTS = (_PARQUET, _ARROW_FILE, b"\xff\xff\xff\xff")


def arrow_entries(path: Path, start: bytes) -> Iterator[Entry]:
    """The rows of a Parquet or Arrow file whose first bytes are `start`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        if start.startswith(_PARQUET):
            batches = pq.ParquetFile(path).iter_batches(batch_size=256)
        elif start.startswith(_ARROW_FILE):
            batches = pa.ipc.open_file(pa.memory_map(str(path))).read_all().to_batches()
        else:
            batches = pa.ipc.open_stream(pa.memory_map(str(path)))
        for batch in batches:
            for row, dropped in arrow_rows(batch):
                number += 1
                yield f"row {number}", row, dropped
    except (pa.ArrowException, OSError) as error:
        yield f"row {number + 1}", None, Dropped("cut_off_file", first_line(error))


def arrow_rows(table: "pa.Table | pa.RecordBatch") -> Iterator[tuple[Any, Dropped | None]]:
    """Each row as plain JSON, or with the reason why it is not."""
    import pyarrow as pa

    kind = pa.struct(table.schema)
    # A log's own times. One further down was a string that a loader changed, and its spelling is lost.
    times = [column.name for column in kind if pa.types.is_temporal(column.type)]
    for row in table.to_pylist():
        row |= {name: str(row[name]) for name in times if row[name] is not None}
        removed: list[tuple[str, str]] = []
        try:
            value = literals.check_value(_from_arrow(row, kind, removed))
        except BadRecord as bad:
            yield row, bad.dropped
        except (ValueError, RecursionError) as error:
            yield row, Dropped("invalid_json", first_line(error))
        else:
            arguments = sorted({key for above, key in removed if above in _ARGUMENT_KEYS})
            yield (value | {NULLS_REMOVED: arguments} if removed else value), None


def _from_arrow(value: Any, kind: "pa.DataType", removed: list[tuple[str, str]], above: str = "") -> Any:
    """A struct column gives every row the keys of all the others, as nulls. Those are taken out again."""
    if isinstance(value, dict):
        removed += [(above, key) for key, item in value.items() if item is None]
        given = {key: item for key, item in value.items() if item is not None}
        return {key: _from_arrow(item, kind.field(key).type, removed, key) for key, item in given.items()}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: _from_arrow(item, kind.item_type, removed) for key, item in value}
    if isinstance(value, list):
        return [_from_arrow(item, kind.value_type, removed) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    return value


def csv_entries(path: Path, file: IO[str], is_record: IsRecord) -> Iterator[Entry]:
    """The header names the columns. Cells stay strings, which the readers open where they expect JSON."""
    csv.field_size_limit(literals.MAX_RECORD_CHARS)
    head = list(islice(file, _MAX_TITLE_LINES))
    above = _header_place(head, is_record)
    if titles := [line for line in head[:above] if re.search(r"\w", line) and not re.match(r'"?sep=', line)]:
        log.info("%s: line %d is read as the header, and the %d above it as a title.", path, above + 1, len(titles))
    delimiter = _delimiter("".join(head[above : above + 1])) or ("\t" if ".tsv" in path.suffixes else ",")
    lines = csv.reader(chain(head[above:], file), delimiter=delimiter, strict=True)
    try:
        names = _names(next(lines, []))
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise UsageError(f"{path} has two columns named {repeated[0]}. Rename one.")
        for number, cells in enumerate(lines, above + 2):
            if any(cell.strip() for cell in cells):
                yield f"row {number}", *_csv_row(names, cells)
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {above + lines.line_num} is not valid CSV: {error}. "
            "Quote each cell, and double the quotes in it."
        ) from error


def _delimiter(line: str) -> str | None:
    try:
        return csv.Sniffer().sniff(line, ",;\t|").delimiter
    except csv.Error:  # One column.
        return None


def _names(cells: list[str]) -> list[str]:
    return [name.strip().lower() if name.isupper() or name.istitle() else name.strip() for name in cells]


def _header_place(lines: list[str], is_record: IsRecord) -> int:
    """The first line that names a record's keys, or else several columns. Spreadsheets put a title or `sep=` above."""
    rows = [list(filter(None, _names(re.split(r'["\s]*[,;\t|\n]["\s]*', line.lstrip('"')[:4000])))) for line in lines]
    named = [
        place
        for place, row in enumerate(rows)
        if row and sum(bool(_COLUMN_NAME.fullmatch(name)) for name in row) > len(row) / 2
    ]
    known = (place for place in named if is_record(dict.fromkeys(rows[place], '[{"": 0}]')))
    several = (place for place in named if len(rows[place]) > 1)
    return next(chain(known, several, (place for place, row in enumerate(rows) if row)), 0)


def _csv_row(names: list[str], cells: list[str]) -> tuple[Any, Dropped | None]:
    if any(cell.strip() for cell in cells[len(names) :]):
        return cells, Dropped("invalid_csv", f"{len(cells)} cells under {len(names)} columns; is line 1 the header?")
    row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    try:
        check_encoding("".join(cells))
    except BadRecord as bad:
        return row, bad.dropped
    return row, None
