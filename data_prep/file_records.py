"""The records of one file, less those under the key of another split."""

from collections.abc import Iterator
from pathlib import Path

from tooltune.data_prep.containers import entries
from tooltune.data_prep.jsonstream import Entry
from tooltune.data_prep.ledger import Ledger, Record
from tooltune.data_prep.readers import is_record
from tooltune.data_prep.readers.tracing import spans_in
from tooltune.data_prep.splits import Choice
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
    """A held-out key is read after all if the file holds nothing else."""
    reasons: dict[str, str | None] = {}

    def skips(keys: str) -> bool:
        if keys not in reasons:
            reasons[keys] = choice.skips(keys)
        return bool(reasons[keys])

    count = 0
    for entry in entries(path, is_record, skips):
        if choice.split and not reasons:  # Its records stand under no keys.
            break
        count += 1
        yield entry
    if choice.split and not count:
        raise UsageError(f"{path} has no split {choice.split}, by its name or by a key. Check @split=.")
    if reasons and not count:
        yield from entries(path, is_record)
        return
    for keys, why in reasons.items():
        if why:
            ledger.leave_out(f"{keys!r} in {path}", why)
