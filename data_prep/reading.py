"""From a source's files to drafts, with every record counted."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from tooltune.data_prep.containers import entries
from tooltune.data_prep.file_records import records_in
from tooltune.data_prep.ledger import Draft, Ledger, Record
from tooltune.data_prep.readers import LOG_READERS, READERS, detect, is_record
from tooltune.data_prep.readers.bodies import marked_bad, refuse_unread
from tooltune.data_prep.readers.chains import Chains
from tooltune.data_prep.readers.common import check_order, tidied
from tooltune.data_prep.readers.join import Spill, join_requests
from tooltune.data_prep.readers.logs import LoggedExchange
from tooltune.data_prep.readers.queries import read_seal
from tooltune.data_prep.readers.settings import forcing, tool_choice
from tooltune.data_prep.readers.spans import exports
from tooltune.data_prep.readers.spans.conventions import responses_row
from tooltune.data_prep.readers.spans.model_calls import model_calls
from tooltune.data_prep.readers.spans.span import Span
from tooltune.data_prep.readers.step_rows import StepRows
from tooltune.data_prep.repair.nulls import with_nulls
from tooltune.data_prep.sources import Source
from tooltune.data_prep.tables import NULLS_REMOVED
from tooltune.data_prep.tool_lists import Offered
from tooltune.messages.faults import BadRecord, Dropped, attempt
from tooltune.trace import Json, Trace

log = logging.getLogger(__name__)

# What some formats read, and would be a stray part of the conversation in any other.
_OWN_KEYS = {"responses": ("input",), "glaive": ("chat",), "preference": ("prompt", "chosen")}


class _Pending:
    """The rows that wait on disk until the whole source is read."""

    def __init__(self, step_rows: StepRows) -> None:
        self.step_rows = step_rows
        self.requests = Spill()
        self.chains = Chains()
        self.spans = Spill()

    def close(self) -> None:
        for store in (self.step_rows, self.requests, self.chains, self.spans):
            store.close()


class SourceReader:
    """The `given` tools go to the records that have none, and their read-only marks with them."""

    def __init__(self, ledger: Ledger, keep_retries: bool, given: Offered | None = None) -> None:
        self._ledger = ledger
        self._keep_retries = keep_retries
        self._tools = given.tools if given else ()
        self._read_only = [tool.name for tool in given.tools if tool.name in given.read_only] if given else []
        self._catalogue = cache(_seal_catalogue)
        self._null_arguments: list[str] | None = None

    def read(self, source: Source) -> Iterator[Draft]:
        """Whole conversations come as they are read. Those that are spread over several rows come last."""
        for file, why in source.skipped.items():
            self._ledger.leave_out(str(file), why)
        with closing(_Pending(StepRows(self._ledger, self._keep_retries))) as pending:
            for path in source.files:
                for record, dropped in records_in(path, source.choice, self._ledger):
                    yield from self._record(record, dropped, pending)
            self._null_arguments = None
            for _, spans in pending.spans.groups():
                self._hold_model_calls(spans, pending)
            for previous, record in pending.chains.waiting():
                outcome = attempt(self._chained_request, record, previous, pending)
                if isinstance(outcome, Dropped):
                    self._ledger.drop(record, outcome)
            for _, requests in pending.requests.groups():
                yield from join_requests(requests, self._ledger)
            yield from pending.step_rows.held_drafts()

    def _record(self, record: Record, dropped: Dropped | None, pending: _Pending) -> list[Draft]:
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

    def _drafts(self, kind: str | None, record: Record, pending: _Pending) -> list[Draft]:
        row = record.raw
        if kind is None:
            found = f"its keys are {', '.join(list(row)[:8])}" if isinstance(row, dict) else "it is not an object"
            raise BadRecord("unknown_format", found)
        self._ledger.formats[record.source or (kind == "span" and exports.tool_of(row)) or kind] += 1
        self._null_arguments = row.pop(NULLS_REMOVED, None)
        if self._null_arguments is not None:
            record.repairs.add("column_nulls_removed")
        if kind not in (*LOG_READERS, "preference", "span") and (bad := marked_bad(row)):
            raise BadRecord(bad.reason, bad.detail)
        if kind == "toolbench_answer":
            return pending.step_rows.answer_file(record)
        if kind == "toolbench":
            pending.step_rows.hold(record)
        elif kind == "span":
            self._hold_span(record, pending)
        elif kind not in LOG_READERS:
            return [self._conversation(kind, record)]
        elif kind != "request_response" or not pending.chains.holds_back(record):
            exchange = LOG_READERS[kind](row, record.repairs)
            self._hold_request(record, replace(exchange, refused=marked_bad(row)), pending)
        return []

    def _conversation(self, kind: str, record: Record) -> Draft:
        row = record.raw
        if kind == "seal":
            trace = read_seal(row, record.repairs, self._catalogue(Path(record.file).absolute().parent))
        else:
            trace = READERS[kind](row, record.repairs)
        refuse_unread(row, trace, _OWN_KEYS.get(kind, ()))
        if row.get("previous_response_id"):
            raise BadRecord("missing_history", "it follows a response, and has none of its own")
        trace = self._checked(trace, record)
        record.open_steps = len(trace.targets)
        draft = Draft(trace, dict.fromkeys(trace.targets, record))
        last = max(place for place, turn in enumerate(trace.turns) if turn.role == "assistant")
        if last in draft.records and (forced := forcing(tool_choice(row), trace.tools, trace.turns[last])):
            self._ledger.refuse(draft, {last: forced})
        return draft

    def _hold_span(self, record: Record, pending: _Pending) -> None:
        """A span waits for the rest of its trace. One that is no model's call is kept only as context."""
        span = exports.to_span(str(exports.tool_of(record.raw)), record.raw)
        if span.kind != "model":
            if span.trace:
                pending.spans.add(span.trace, (None, span))
            record.raw = None  # Most spans are of this kind, and the rejects would be as large as the export.
            raise BadRecord("not_a_model_call", f"a span named {span.name!r:.60}")
        if (row := responses_row(span)) and pending.chains.holds_back(replace(record, raw=row)):
            return
        if span.trace:
            pending.spans.add(span.trace, (record, span))
        else:
            self._hold_model_calls([(record, span)], pending)

    def _hold_model_calls(self, spans: list[tuple[Record | None, Span]], pending: _Pending) -> None:
        for record, exchange in model_calls(spans):
            outcome = (
                exchange if isinstance(exchange, Dropped) else attempt(self._hold_request, record, exchange, pending)
            )
            if isinstance(outcome, Dropped):
                self._ledger.drop(record, outcome)

    def _checked(self, trace: Trace, record: Record) -> Trace:
        """The trace with its name and its tools, tidied, if its turns are in an order that can be trained on."""
        name = record.name if record.raw.get("id") in (None, "") else str(record.raw["id"])
        read_only = _names(record.raw, "read_only")
        if self._tools and not trace.tools:
            record.repairs.add("tool_list_added")
            read_only = tuple(dict.fromkeys([*read_only, *self._read_only]))
        trace = replace(
            trace,
            id=name,
            tools=trace.tools or self._tools,
            turns=tuple(tidied(trace.turns, record.repairs)),
            free_arguments=_names(record.raw, "free_arguments"),
            read_only=read_only,
            synthetic=_synthetic(record.raw),
        )
        check_order(trace.turns)
        if self._null_arguments:
            trace = with_nulls(trace, self._null_arguments, self._ledger)
        if not trace.tools and any(trace.turns[index].calls for index in trace.targets):
            self._ledger.unlisted_tools.add(call for turn in trace.turns for call in turn.calls)
            raise BadRecord("no_tool_list", "it makes calls, and the log has no definitions of the tools")
        return trace

    def _hold_request(self, record: Record, exchange: LoggedExchange, pending: _Pending) -> None:
        trace = self._checked(exchange.trace, record)
        own = tuple(index for index in exchange.own if trace.turns[index].is_target)
        if not own:
            raise BadRecord("no_target", "the response has no assistant turn to train on")
        refused = exchange.refused or forcing(exchange.choice, trace.tools, trace.turns[own[0]])
        exchange = replace(exchange, trace=trace, own=own, refused=refused)
        # The trace says the same, and a conversation's rows are all in memory while they are joined.
        pending.requests.add(trace.query, (replace(record, raw=None), exchange))

    def _chained_request(self, record: Record, previous: str, pending: _Pending) -> None:
        row = pending.chains.with_history(record.raw, previous)
        self._hold_request(record, LOG_READERS["request_response"](row, record.repairs), pending)


def _names(row: Json, key: str) -> tuple[str, ...]:
    """A log may use the key for something else, such as a flag, so only a list of texts is ours."""
    given = row.get(key)
    if isinstance(given, list) and all(isinstance(name, str) for name in given):
        return tuple(given)
    return ()


def _synthetic(row: Json) -> Json | None:
    mark = row.get("synthetic")
    return mark if isinstance(mark, dict) and isinstance(mark.get("teacher"), str) else None


def _seal_catalogue(folder: Path) -> dict[str, Json]:
    files = [*folder.parent.glob("tool.json*"), *folder.glob("tool*.json*")]
    rows = (row for file in files for _, row, _ in entries(file, is_record))
    return {str(row["api_name"]): row for row in rows if detect(row) == "seal_tool"}
