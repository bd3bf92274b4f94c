"""An append-only file of what was paid for or had an effect, such as a model's replies and tools' results."""

from pathlib import Path

from tooltune.trace import Json
from tooltune.utils.files import append_journal, read_journal, write_jsonl


class KeyedJournal:
    """Each row has a `key`. Rows that are never asked for again stay in the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: dict[str, Json] = {row["key"]: row for row in read_journal(path)}
        self._is_whole = False

    def add(self, key: str, row: Json) -> None:
        if not self._is_whole:
            write_jsonl(self.path, self.rows.values())  # Without a line that a kill left unfinished.
            self._is_whole = True
        self.rows[key] = {"key": key, **row}
        append_journal(self.path, [self.rows[key]])
