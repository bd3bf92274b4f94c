"""What was paid for or had an effect: the teacher's answers and the tools' results.

All else follows from these and the seed. So a repeated command goes the same way, at no cost, to where it stopped.
"""

from pathlib import Path

from tooltune.trace import Json
from tooltune.utils.files import append_journal, read_journal, write_jsonl


class TeacherJournal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows = {row["key"]: row for row in read_journal(path)}
        write_jsonl(path, self._rows.values())  # Without a line that a kill left unfinished.

    def __contains__(self, key: str) -> bool:
        return key in self._rows

    def __getitem__(self, key: str) -> Json:
        return self._rows[key]

    def add(self, key: str, row: Json) -> None:
        self._rows[key] = {"key": key, **row}
        append_journal(self._path, [self._rows[key]])
