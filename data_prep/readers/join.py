"""Joins the rows that hold the steps of one conversation, wherever they stand in the input."""

import hashlib
import json
import operator
import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from tooltune.credentials import looks_random
from tooltune.data_prep.ledger import Draft, Ledger, Record
from tooltune.data_prep.readers.logs import LoggedExchange
from tooltune.messages.faults import Dropped
from tooltune.trace import Call, Tool, Trace, Turn

Step = tuple[Record, tuple[Turn, ...]]

_REPEATED = Dropped("duplicate", "the same step stands in another row")


def _hash(text: str, before: bytes = b"") -> bytes:
    return hashlib.sha1(before + text.encode(errors="surrogatepass"), usedforsecurity=False).digest()


class Spill:
    """Groups rows on disk, so that memory does not grow with the file."""

    def __init__(self) -> None:
        # An empty name makes a private file that is removed even if the process is killed.
        self._db = sqlite3.connect("")
        self._db.executescript(
            "PRAGMA page_size=16384; PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-8192;"
            "CREATE TABLE heads(id INTEGER PRIMARY KEY, key BLOB UNIQUE, head BLOB);"
            "CREATE TABLE rows(head INTEGER, row BLOB); CREATE INDEX by_head ON rows(head);"
        )

    def add(self, key: str, row: Any, head: Any = None) -> None:
        """`head` is what all rows of this key share. It is stored once."""
        hashed = _hash(key)
        found = self._db.execute("SELECT id FROM heads WHERE key = ?", (hashed,)).fetchone()
        if found is None:
            cursor = self._db.execute("INSERT INTO heads(key, head) VALUES (?, ?)", (hashed, pickle.dumps(head)))
            found = (cursor.lastrowid,)
        self._db.execute("INSERT INTO rows VALUES (?, ?)", (found[0], pickle.dumps(row)))

    def first(self, key: str) -> Any:
        """The first row of this key, or None."""
        query = "SELECT row FROM rows WHERE head = (SELECT id FROM heads WHERE key = ?) ORDER BY rowid"
        found = self._db.execute(query, (_hash(key),)).fetchone()
        return pickle.loads(found[0]) if found else None

    def groups(self) -> Iterator[tuple[Any, list[Any]]]:
        """Each head with its rows, in order of first appearance."""
        rows = self._db.execute("SELECT head, row FROM rows INDEXED BY by_head ORDER BY head, rowid")
        for number, group in groupby(rows, key=lambda row: row[0]):
            (head,) = self._db.execute("SELECT head FROM heads WHERE id = ?", (number,)).fetchone()
            yield pickle.loads(head), [pickle.loads(row) for _, row in group]

    def close(self) -> None:
        self._db.close()


def _same(turn: Turn, other: Turn) -> bool:
    # A row that has lost the retry message still has the thought about it. Calls go by repr, since 1 == 1.0 == True.
    same_thought = turn.thought == other.thought or not (turn.thought and other.thought)
    same_text = (turn.role, turn.content) == (other.role, other.content) and same_thought
    return same_text and (not turn.calls + other.calls or repr(turn.calls) == repr(other.calls))


def join_steps(name: str, tools: tuple[Tool, ...], steps: Sequence[Step], ledger: Ledger) -> list[Draft]:
    """ToolBench's rows as one draft for each branch. A step that several branches share is a target in only one."""
    branches: list[tuple[list[Turn], dict[int, Record]]] = []
    for record, turns in sorted(steps, key=lambda step: -len(step[1])):
        last = len(turns) - 1
        holders = [branch for branch in branches if all(map(_same, turns, branch[0]))]
        if any(last in records for _, records in holders):
            ledger.drop_step(record, _REPEATED)
        elif holders:
            branch, records = holders[0]
            branch[last] = turns[last]
            records[last] = record
        else:
            branches.append((list(turns), {last: record}))
    return [
        Draft(Trace(f"{name}/{number}" if number else name, tools, tuple(turns)), records)
        for number, (turns, records) in enumerate(branches)
    ]


@dataclass(frozen=True)
class _Request:
    """A logged request. For each turn, it has two hashes of the conversation up to there."""

    record: Record
    exchange: LoggedExchange
    # With the tools and the system prompt: requests with the same one can be a single trace.
    prompts: list[bytes]
    # Without them, since both may change while a conversation goes on.
    dialogues: list[bytes]


def _said(turn: Turn) -> str:
    """Clients send a reply back without its thought, and may reorder its keys or trim its words."""
    return json.dumps([turn.role, turn.content.strip(), [call.to_json() for call in turn.calls]], sort_keys=True)


def _hashed(record: Record, exchange: LoggedExchange) -> _Request:
    request = _Request(record, exchange, [], [])
    prompt = _hash(json.dumps([tool.to_json() for tool in exchange.trace.tools], sort_keys=True))
    dialogue = b""
    for turn in exchange.trace.turns:
        said = _said(turn)
        prompt = _hash(said, prompt)
        if turn.role != "system":
            dialogue = _hash(said, dialogue)
        request.prompts.append(prompt)
        request.dialogues.append(dialogue)
    return request


def _as_replied(logged: Sequence[tuple[Record, LoggedExchange]]) -> list[tuple[Record, LoggedExchange]]:
    """A client may send a step back otherwise than the model wrote it. The reply's own version is the true one."""
    if len(logged) == 1:
        return list(logged)
    replies: dict[Any, dict[str, Turn]] = {}
    replied: set[tuple[str | None, str]] = set()
    for _, exchange in logged:
        for place in exchange.own:
            turn = exchange.trace.turns[place]
            for call_id in exchange.ids.get(place, ()):
                replies.setdefault(_step_key(exchange, place, call_id), {})[_said(turn)] = turn
                replied.add((call_id, _said(turn)))
    mended = []
    for record, exchange in logged:
        turns = list(exchange.trace.turns)
        for place, ids in exchange.ids.items():
            key = _step_key(exchange, place, ids[0])
            if place < exchange.own[0] and key in replies and _said(turns[place]) not in replies[key]:
                true = _true_version(turns[place], list(replies[key].values()), key == ids[0])
                if true is not turns[place]:
                    record.repairs.add("history_differs_from_reply")
                    turns[place] = true
            if place < exchange.own[0] and ids[0] and (ids[0], _said(turns[place])) in replied:
                # Its own request teaches it. Here a client may have trimmed the history before it.
                turns[place] = replace(turns[place], weight=0)
        if any(map(operator.is_not, turns, exchange.trace.turns)):
            exchange = replace(exchange, trace=replace(exchange.trace, turns=tuple(turns)))
        mended.append((record, exchange))
    return mended


def _step_key(exchange: LoggedExchange, place: int, call_id: str | None) -> Any:
    """A random id names its step. One such as `call_0` is given again in each conversation."""
    if isinstance(call_id, str) and looks_random(call_id):
        return call_id
    return call_id, tuple(turn.content for turn in exchange.trace.turns[:place] if turn.role in ("user", "tool"))


def _true_version(sent: Turn, replies: list[Turn], is_same_step: bool) -> Turn:
    names = [call.name for call in sent.calls]
    alike = [reply for reply in replies if [call.name for call in reply.calls] == names]
    alike = [reply for reply in alike if is_same_step or all(map(_agree, reply.calls, sent.calls))]
    if len(alike) == 1:
        return replace(alike[0], weight=sent.weight)
    # Such as parallel calls that are sent back one by one.
    is_part = any(all(call in reply.calls for call in sent.calls) for reply in replies)
    return replace(sent, weight=0) if is_same_step or is_part or alike else sent


def _agree(one: Call, other: Call) -> bool:
    return all(other.arguments.get(name, value) == value for name, value in one.arguments.items())


def join_requests(logged: Sequence[tuple[Record, LoggedExchange]], ledger: Ledger) -> Iterator[Draft]:
    """Requests that extend one another as one draft. Each step is a target once, as its own response has it."""
    requests = [_hashed(record, exchange) for record, exchange in _as_replied(logged)]
    requests.sort(key=lambda request: request.exchange.refused is not None)  # A free choice of the same step wins.
    owners: dict[bytes, _Request] = {}
    trained: set[bytes] = set()
    for request in requests:
        request.record.open_steps = len(request.exchange.own)
        for index in request.exchange.own:
            trained.add(request.dialogues[index])
            if owners.setdefault(request.prompts[index], request) is not request:
                request.record.raw = request.exchange.trace.to_json()
                ledger.drop_step(request.record, _REPEATED)
    for request in sorted(requests, key=lambda each: -len(each.prompts)):
        if any(owners.get(request.prompts[index]) is request for index in request.exchange.own):
            draft, refused = _branch(request, owners, trained)
            ledger.refuse(draft, refused)
            yield draft


def _branch(request: _Request, owners: dict[bytes, _Request], trained: set[bytes]) -> tuple[Draft, dict[int, Dropped]]:
    """Takes the steps on this request's path out of `owners`. A step whose own request is not logged is its own."""
    turns = list(request.exchange.trace.turns)
    records = {}
    refused = {}
    for index, turn in enumerate(turns):
        if owner := owners.pop(request.prompts[index], None):
            turns[index] = owner.exchange.trace.turns[index]
            records[index] = owner.record
            if owner.exchange.refused:
                refused[index] = owner.exchange.refused
        elif turn.is_target and request.dialogues[index] not in trained:
            trained.add(request.dialogues[index])
            request.record.open_steps += 1
            records[index] = request.record
        elif turn.is_target:
            turns[index] = replace(turn, weight=0)
    return Draft(replace(request.exchange.trace, turns=tuple(turns)), records), refused
