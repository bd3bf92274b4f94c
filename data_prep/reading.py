"""From a source's files to drafts, with every record counted."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tooltune.data_prep.chains import Chains
from tooltune.data_prep.containers import entries
from tooltune.data_prep.join import Spill, Step, join_requests, join_steps
from tooltune.data_prep.jsonstream import Entry
from tooltune.data_prep.ledger import Draft, Ledger, Record
from tooltune.data_prep.readers import LOG_READERS, READERS, detect, is_record, toolbench
from tooltune.data_prep.readers.bodies import refuse_unread
from tooltune.data_prep.readers.common import tidied
from tooltune.data_prep.readers.logs import Exchange
from tooltune.data_prep.readers.queries import read_seal
from tooltune.data_prep.readers.sharegpt import conversation
from tooltune.data_prep.readers.tracing import spans_in
from tooltune.data_prep.sources import Source
from tooltune.data_prep.splits import Choice
from tooltune.data_prep.tables import NULLS_REMOVED
from tooltune.errors import UsageError
from tooltune.messages.chat import read_message
from tooltune.messages.faults import BadRecord, Dropped, wrong_shapes_refused
from tooltune.trace import Json, Tool, Trace, Turn

log = logging.getLogger(__name__)
T = TypeVar("T")


def attempt(read: Callable[..., T], *arguments: Any) -> T | Dropped:
    """What the reader gives, or why it cannot."""
    try:
        with wrong_shapes_refused():
            return read(*arguments)
    except BadRecord as bad:
        return bad.dropped


class SourceReader:
    """`tools` go to the records that have none."""

    def __init__(self, ledger: Ledger, keep_retries: bool, tools: tuple[Tool, ...] = ()) -> None:
        self._ledger = ledger
        self._keep_retries = keep_retries
        self._tools = tools
        self._catalogue = cache(_seal_catalogue)

    def read(self, source: Source) -> Iterator[Draft]:
        """Whole conversations come as they are read. Those that are spread over several rows come last."""
        for file, why in source.skipped.items():
            self._ledger.leave_out(str(file), why)
        with closing(_Pending()) as pending:
            for path in source.files:
                for record, dropped in self._records(path, source.choice):
                    yield from self._record(record, dropped, pending)
            for previous, record in pending.chains.waiting():
                outcome = attempt(self._chained_request, record, previous, pending)
                if isinstance(outcome, Dropped):
                    self._ledger.drop(record, outcome)
            for _, requests in pending.requests.groups():
                yield from join_requests(requests, self._ledger)
            for system, rows in pending.step_rows.groups():
                yield from self._step_rows(system, rows)

    def _entries(self, path: Path, choice: Choice) -> Iterator[Entry]:
        """Records under the key of a held-out split are left out, unless the file holds nothing else."""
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
                self._ledger.leave_out(f"{keys!r} in {path}", why)

    def _records(self, path: Path, choice: Choice) -> Iterator[tuple[Record, Dropped | None]]:
        for position, row, dropped in self._entries(path, choice):
            if dropped or not isinstance(row, dict) or "resourceSpans" not in row:
                yield Record(str(path), position, row), dropped
                continue
            spans = attempt(spans_in, row)
            if isinstance(spans, Dropped):
                yield Record(str(path), position, row), spans
            else:
                yield from ((Record(str(path), f"{position}.{n}", span), None) for n, span in enumerate(spans, 1))

    def _record(self, record: Record, dropped: Dropped | None, pending: "_Pending") -> list[Draft]:
        kind = detect(record.raw)
        if kind == "seal_tool":
            self._ledger.skipped["tool_definitions"] += 1
            return []
        self._ledger.read += 1
        result = attempt(self._drafts, kind, record, pending) if dropped is None else dropped
        if not isinstance(result, Dropped):
            return result
        if result.reason in ("cut_off_file", "not_json") and self._ledger.read > 1:
            log.warning("%s, %s: %s (%s).", record.file, record.position, result.reason, result.detail)
        self._ledger.drop(record, result)
        return []

    def _drafts(self, kind: str | None, record: Record, pending: "_Pending") -> list[Draft]:
        row = record.raw
        if kind is None:
            found = f"its keys are {', '.join(list(row)[:8])}" if isinstance(row, dict) else "it is not an object"
            raise BadRecord("unknown_format", found)
        self._ledger.formats[kind] += 1
        if row.pop(NULLS_REMOVED, False):
            record.repairs.add("column_nulls_removed")
        if kind == "toolbench_answer":
            return self._answer_file(record, row["answer_generation"])
        if kind == "toolbench":
            _hold_step_row(record, pending.step_rows)
        elif kind not in LOG_READERS:
            return [self._conversation(kind, record)]
        elif kind != "request_response" or not pending.chains.holds_back(record):
            self._hold_request(record, LOG_READERS[kind](row, record.repairs), pending)
        return []

    def _conversation(self, kind: str, record: Record) -> Draft:
        row = record.raw
        if kind == "seal":
            trace = read_seal(row, record.repairs, self._catalogue(Path(record.file).absolute().parent))
        else:
            trace = READERS[kind](row, record.repairs)
        refuse_unread(row, trace, {"responses": ("input",), "glaive": ("chat",)}.get(kind, ()))
        if row.get("previous_response_id"):
            raise BadRecord("missing_history", "it follows a response, and has none of its own")
        trace = self._checked(trace, record)
        record.open_steps = len(trace.targets)
        return Draft(trace, dict.fromkeys(trace.targets, record))

    def _checked(self, trace: Trace, record: Record) -> Trace:
        """The trace with its name and its tools, tidied, if its turns are in an order that can be trained on."""
        name = _name(record) if record.raw.get("id") in (None, "") else str(record.raw["id"])
        if self._tools and not trace.tools:
            record.repairs.add("tool_list_added")
        trace = Trace(name, trace.tools or self._tools, tuple(tidied(trace.turns, record.repairs)))
        _check_order(trace.turns)
        if not trace.tools and any(trace.turns[index].calls for index in trace.targets):
            raise BadRecord("no_tool_list", "it makes calls, but lists no tools")
        return trace

    def _hold_request(self, record: Record, exchange: Exchange, pending: "_Pending") -> None:
        trace = self._checked(exchange.trace, record)
        own = tuple(index for index in exchange.own if trace.turns[index].is_target)
        if not own:
            raise BadRecord("no_target", "the response has no assistant turn to train on")
        # The trace says the same, and a conversation's rows are all in memory while they are joined.
        pending.requests.add(trace.query, (replace(record, raw=None), Exchange(trace, own)))

    def _chained_request(self, record: Record, previous: str, pending: "_Pending") -> None:
        row = pending.chains.with_history(record.raw, previous)
        self._hold_request(record, LOG_READERS["request_response"](row, record.repairs), pending)

    def _answer_file(self, record: Record, answer: Json) -> list[Draft]:
        steps = toolbench.raw_steps(answer)
        opening = steps[-1][0]
        overview = str(opening.get("content")) if opening.get("role") == "system" else ""
        setting = toolbench.read_setting(answer["function"], overview)
        record.raw = {"answer_generation": answer}  # The search tree beside it is large and unused.
        record.open_steps = len(steps)
        name = f"{Path(record.file).parent.name}/{_name(record)}"
        return self._joined(name, setting, [(record, step) for step in steps])

    def _step_rows(self, system: str, rows: list[tuple[str, str, set[str], list[Json]]]) -> list[Draft]:
        steps = []
        for file, position, repairs, messages in rows:
            turns = [{"from": "system", "value": system}, *messages]
            steps.append((Record(file, position, {"conversations": turns}, repairs, open_steps=1), messages))
        setting = attempt(toolbench.setting_in_system, system)
        if not isinstance(setting, Dropped):
            return self._joined(_name(steps[0][0]), setting, steps)
        for record, _ in steps:
            self._ledger.drop(record, setting)
        return []

    def _joined(self, name: str, setting: toolbench.Setting, steps: list[tuple[Record, list[Json]]]) -> list[Draft]:
        good: list[Step] = []
        for record, messages in steps:
            record.repairs |= setting.repairs
            turns = attempt(self._step, messages, record)
            if isinstance(turns, Dropped):
                self._ledger.drop_step(record, turns)
            else:
                good.append((record, setting.system + turns))
        return join_steps(name, setting.tools, good, self._ledger)

    def _step(self, messages: list[Json], record: Record) -> tuple[Turn, ...]:
        turns = toolbench.read_step(messages, self._keep_retries, record.repairs)
        _check_order(turns)
        return turns


class _Pending:
    """The rows that wait on disk until the whole source is read."""

    def __init__(self) -> None:
        self.step_rows = Spill()
        self.requests = Spill()
        self.chains = Chains()

    def close(self) -> None:
        for store in (self.step_rows, self.requests, self.chains):
            store.close()


def _hold_step_row(record: Record, spill: Spill) -> None:
    row = record.raw
    messages = conversation(row, record.repairs)
    system = row.get("system") or "\n".join(read_message(messages.pop(0), record.repairs).content.words)
    refuse_unread(row, Trace("", (), ()), ("id",))
    query = messages[0].get("content") if messages else ""
    spill.add(f"{system}\0{query}", (record.file, record.position, record.repairs, messages), system)


def _seal_catalogue(folder: Path) -> dict[str, Json]:
    files = [*folder.parent.glob("tool.json*"), *folder.glob("tool*.json*")]
    rows = (row for file in files for _, row, _ in entries(file, is_record))
    return {str(row["api_name"]): row for row in rows if detect(row) == "seal_tool"}


def _name(record: Record) -> str:
    return f"{Path(record.file).stem}:{record.position.split()[-1]}"


def _check_order(turns: tuple[Turn, ...]) -> None:
    if not any(turn.role == "user" for turn in turns) and any(turn.role == "assistant" for turn in turns):
        raise BadRecord("no_query", "the user never speaks")
    first = next((index for index, turn in enumerate(turns) if turn.is_target), None)
    if first is None:
        raise BadRecord("no_target", "no assistant turn to train on")
    if not any(turn.role == "user" and turn.content.strip() for turn in turns[:first]):
        raise BadRecord("no_query", "no user turn before the first target")
    for before, turn in zip((None, *turns), turns, strict=False):
        if turn.role == "tool" and not (before and (before.calls or before.role == "tool")):
            raise BadRecord("result_without_call", "a tool result follows no call")
