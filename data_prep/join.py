"""Joins step rows into traces, wherever they stand in the input."""

import hashlib
import marshal
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from tooltune.data_prep.ledger import Draft, Dropped, Ledger, Record
from tooltune.trace import Tool, Trace, Turn

Step = tuple[Record, tuple[Turn, ...]]


class Spill:
    """Groups rows on disk, so that memory does not grow with the file."""

    def __init__(self) -> None:
        # An empty name makes a private file that is removed even if the process is killed.
        self._db = sqlite3.connect("")
        self._db.executescript(
            "PRAGMA page_size=16384; PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-65536;"
            "CREATE TABLE heads(id INTEGER PRIMARY KEY, key BLOB UNIQUE, head BLOB);"
            "CREATE TABLE rows(head INTEGER, row BLOB); CREATE INDEX by_head ON rows(head);"
        )

    def add(self, system: str, query: str, row: Any) -> None:
        key = hashlib.sha1(f"{system}\0{query}".encode(errors="surrogatepass"), usedforsecurity=False).digest()
        found = self._db.execute("SELECT id FROM heads WHERE key = ?", (key,)).fetchone()
        if found is None:
            cursor = self._db.execute("INSERT INTO heads(key, head) VALUES (?, ?)", (key, marshal.dumps(system)))
            found = (cursor.lastrowid,)
        self._db.execute("INSERT INTO rows VALUES (?, ?)", (found[0], marshal.dumps(row)))

    def groups(self) -> Iterator[tuple[str, list[Any]]]:
        """Each system prompt with the rows of one query, in order of first appearance."""
        rows = self._db.execute("SELECT head, row FROM rows INDEXED BY by_head ORDER BY head, rowid")
        for head, group in groupby(rows, key=lambda row: row[0]):
            (system,) = self._db.execute("SELECT head FROM heads WHERE id = ?", (head,)).fetchone()
            yield marshal.loads(system), [marshal.loads(row) for _, row in group]

    def close(self) -> None:
        self._db.close()


def _same(turn: Turn, other: Turn) -> bool:
    # By repr, since 1 == 1.0 == True.
    same_text = (turn.role, turn.content, turn.thought) == (other.role, other.content, other.thought)
    return same_text and (not turn.calls + other.calls or repr(turn.calls) == repr(other.calls))


def join(name: str, tools: tuple[Tool, ...], steps: Sequence[Step], ledger: Ledger) -> list[Draft]:
    """One draft for each branch. A step that several branches share is a target in only one of them."""
    branches: list[tuple[list[Turn], dict[int, Record]]] = []
    for record, turns in sorted(steps, key=lambda step: -len(step[1])):
        last = len(turns) - 1
        holders = [branch for branch in branches if all(map(_same, turns, branch[0]))]
        if any(last in records for _, records in holders):
            ledger.drop_step(record, Dropped("duplicate", "the same step stands in another row"))
        elif holders:
            holders[0][0][last] = replace(turns[last], weight=1)
            holders[0][1][last] = record
        else:
            branches.append((list(turns), {last: record}))
    return [
        Draft(Trace(f"{name}/{number}" if number else name, tools, tuple(turns)), records)
        for number, (turns, records) in enumerate(branches)
    ]
