"""The records of one file, less those of another split."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tooltune.data_prep.containers import entries
from tooltune.data_prep.json_files import Entry
from tooltune.data_prep.ledger import Ledger, Record
from tooltune.data_prep.readers import is_record
from tooltune.data_prep.readers.tracing import spans_in
from tooltune.data_prep.sources.splits import Choice, split_of
from tooltune.errors import UsageError
from tooltune.messages.faults import Dropped, attempt


def records_in(path: Path, choice: Choice, ledger: Ledger) -> Iterator[tuple[Record, Dropped | None]]:
    """Each record, with why it cannot be read, if that is known already. Each span of an OTLP export is one."""
    for position, row, dropped in _chosen_entries(path, choice, ledger):
        if dropped or not isinstance(row, dict) or "resourceSpans" not in row:
            yield Record(str(path), position, row), dropped
            continue
        spans = attempt(spans_in, row)
        if isinstance(spans, Dropped):
            yield Record(str(path), position, row), spans
        else:
            yield from ((Record(str(path), f"{position}.{n}", span), None) for n, span in enumerate(spans, 1))


def _chosen_entries(path: Path, choice: Choice, ledger: Ledger) -> Iterator[Entry]:
    """A record's split is its own field, or else the key that it stands under.

    A held-out split is read after all if the file holds nothing else.
    """
    left_out: Counter[tuple[str, bool, str]] = Counter()
    passed = 0

    def skips(keys: str, row: Any) -> bool:
        nonlocal passed
        own = split_of(row)
        why = choice.skips(own or keys) if own or keys or choice.split else None
        if why:
            left_out[own or keys, bool(own), why] += 1
        passed += not why
        return bool(why)

    yield from entries(path, is_record, skips)
    if choice.split and not passed:
        raise UsageError(f"{path} has no split {choice.split}, by its name, a key or a field. Check @split=.")
    if left_out and not passed:
        yield from (entry for entry in entries(path, is_record) if not entry[2])
        return
    for (name, is_own, why), count in left_out.items():
        ledger.leave_out(f"{count} rows of split {name!r} in {path}" if is_own else f"{name!r} in {path}", why)
