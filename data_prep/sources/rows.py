"""Records that a program holds in memory, as a file that the pipeline can read and a run can be resumed from."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tooltune.data_prep.readers import is_record
from tooltune.data_prep.tables import arrow_rows
from tooltune.errors import UsageError
from tooltune.utils.files import cache_dir, file_digest


def _is_dataset(value: Any) -> bool:
    """By its class's name, since importing `datasets` takes seconds."""
    return any(kind.__module__.startswith("datasets.") for kind in type(value).__mro__)


def is_rows(value: Any) -> bool:
    """Whether this is a `Dataset`, or a list of records rather than of sources."""
    if _is_dataset(value):
        return True
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], Mapping):
        return False
    is_source = _is_dataset(value[0]) or ("path" in value[0] and not is_record(value[0]))
    return not is_source


def save_rows(rows: Any) -> Path:
    """Writes `rows/rows-HASH.jsonl` in the cache. The same records give the same file."""
    folder = cache_dir() / "rows"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch) / "rows.jsonl"
        with partial.open("w", encoding="utf-8") as file:
            for number, row in enumerate(_records(rows), 1):
                try:
                    file.write(json.dumps(row, default=_as_json) + "\n")
                except (TypeError, ValueError) as error:
                    raise UsageError(f"Record {number} is not JSON: {error}. Give plain dicts and lists.") from error
        return partial.replace(folder / f"rows-{file_digest(partial)[:16]}.jsonl")


def _records(rows: Any) -> Iterator[Any]:
    if not _is_dataset(rows):
        yield from rows
        return
    if isinstance(rows, Mapping):
        raise UsageError(f"This data set has the splits {', '.join(map(str, rows))}. Give one, as in data['train'].")
    # As Arrow, where the nulls that a struct column adds can be told from the rest.
    for table in rows.with_format("arrow").iter(batch_size=256):
        yield from (row for row, _ in arrow_rows(table))


def _as_json(value: Any) -> Any:
    """The vendors' SDKs give messages as pydantic models."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
