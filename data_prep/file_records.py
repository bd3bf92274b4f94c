"""The records of one file, less those of another split."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from tooltune.data_prep.containers import entries
from tooltune.data_prep.json_files import Entry
from tooltune.data_prep.ledger import Ledger, Record
from tooltune.data_prep.readers import agents, is_record
from tooltune.data_prep.readers.spans.exports import is_export, spans_in
from tooltune.data_prep.sources.splits import Choice, split_of
from tooltune.errors import UsageError
from tooltune.messages.faults import BadRecord, Dropped, attempt


def records_in(path: Path, choice: Choice, ledger: Ledger) -> Iterator[tuple[Record, Dropped | None]]:
    """Each record, with why it cannot be read, if that is known already.

    Each span of an export is a record, and so is each conversation of an agent's log.
    """
    for position, row, dropped in _gathered(_chosen_entries(path, choice, ledger)):
        record = Record(str(path), position, row)
        inside = attempt(_inside, record) if dropped is None else dropped
        if isinstance(inside, Dropped):
            yield record, inside
        else:
            yield from ((each, None) for each in inside)


def _inside(record: Record) -> list[Record]:
    row = record.raw
    repairs: set[str] = set()
    if source := agents.source_of(row):
        rows = agents.SOURCES[source].conversations(row, repairs)
    elif isinstance(row, dict) and is_export(row):
        rows = spans_in(row)
    else:
        return [record]
    if not rows:
        raise BadRecord("no_content", "the log holds no messages")
    numbered = [f"{record.position}.{number}" for number in range(1, len(rows) + 1)]
    places = numbered if len(rows) > 1 else [record.position]
    return [Record(record.file, at, each, set(repairs), source=source) for at, each in zip(places, rows, strict=True)]


def _gathered(found: Iterator[Entry]) -> Iterator[Entry]:
    """The lines or items that are the entries of one log, as one list."""
    runs = groupby(found, key=lambda entry: None if entry[2] else agents.source_of_entry(entry[1]))
    began = broke = False
    for source, run in runs:
        if source is None:
            for entry in run:
                broke = began and not is_record(entry[1])
                yield entry
            continue
        positions, rows, _ = zip(*run, strict=True)
        gap = Dropped("missing_history", "an entry before it in the same log cannot be read") if broke else None
        yield positions[0], list(rows), gap
        began = True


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
