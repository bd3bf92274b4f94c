"""From a source's files to drafts, with every record counted."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tooltune.data_prep.containers import NULLS_REMOVED, entries
from tooltune.data_prep.join import Spill, Step, join
from tooltune.data_prep.ledger import BadRecord, Draft, Dropped, Ledger, Record
from tooltune.data_prep.literals import too_deep
from tooltune.data_prep.readers import READERS, detect, is_record, toolbench
from tooltune.data_prep.readers.queries import read_seal
from tooltune.data_prep.readers.sharegpt import conversation
from tooltune.data_prep.sources import Source
from tooltune.errors import first_line
from tooltune.trace import Json, Tool, Trace, Turn

log = logging.getLogger(__name__)
T = TypeVar("T")


def attempt(read: Callable[..., T], *arguments: Any) -> T | Dropped:
    try:
        return read(*arguments)
    except BadRecord as bad:
        return bad.dropped
    except RecursionError:
        return too_deep().dropped
    except (ValueError, TypeError, KeyError, IndexError, AttributeError) as error:  # A field of the wrong shape.
        return Dropped("malformed_record", f"{type(error).__name__}: {first_line(error)}")


def _seal_catalogue(folder: Path) -> dict[str, Json]:
    files = [*folder.parent.glob("tool.json*"), *folder.glob("tool*.json*")]
    rows = (row for file in files for _, row, _ in entries(file, is_record))
    return {str(row["api_name"]): row for row in rows if detect(row) == "seal_tool"}


def _name(record: Record) -> str:
    return f"{Path(record.file).stem}:{record.position.split()[-1]}"


class SourceReader:
    def __init__(self, ledger: Ledger, keep_retries: bool) -> None:
        self._ledger, self._keep_retries = ledger, keep_retries
        self._catalogue = cache(_seal_catalogue)

    def read(self, source: Source) -> Iterator[Draft]:
        with closing(Spill()) as spill:
            for path in source.files:
                for position, row, dropped in entries(path, is_record):
                    yield from self._record(Record(str(path), position, row), dropped, spill)
            for system, rows in spill.groups():
                yield from self._step_rows(system, rows)

    def _record(self, record: Record, dropped: Dropped | None, spill: Spill) -> list[Draft]:
        kind = detect(record.raw)
        if kind == "seal_tool":
            self._ledger.skipped["tool_definitions"] += 1
            return []
        self._ledger.read += 1
        result = attempt(self._drafts, kind, record, spill) if dropped is None else dropped
        if not isinstance(result, Dropped):
            return result
        if result.reason in ("cut_off_file", "not_json") and self._ledger.read > 1:
            log.warning("%s, %s: %s (%s).", record.file, record.position, result.reason, result.detail)
        self._ledger.drop(record, result)
        return []

    def _drafts(self, kind: str | None, record: Record, spill: Spill) -> list[Draft]:
        row = record.raw
        if kind is None:
            found = f"its keys are {', '.join(list(row)[:8])}" if isinstance(row, dict) else "it is not an object"
            raise BadRecord("unknown_format", found)
        self._ledger.formats[kind] += 1
        if row.pop(NULLS_REMOVED, False):
            record.repairs.add("column_nulls_removed")
        if kind == "toolbench":
            system, *messages = conversation(row, record.repairs)
            query = str(next(iter(messages), {}).get("content"))
            spill.add(system["content"], query, (record.file, record.position, record.repairs, messages))
            return []
        if kind == "toolbench_answer":
            return self._answer_file(record, row["answer_generation"])
        if kind == "seal":
            trace = read_seal(row, record.repairs, self._catalogue(Path(record.file).absolute().parent))
        else:
            trace = READERS[kind](row, record.repairs)
        _check_order(trace)
        record.open_steps = len(trace.targets)
        name = _name(record) if row.get("id") in (None, "") else str(row["id"])
        return [Draft(replace(trace, id=name), dict.fromkeys(trace.targets, record))]

    def _answer_file(self, record: Record, answer: Json) -> list[Draft]:
        steps = toolbench.raw_steps(answer)
        tools = toolbench.toolbench_tools(answer["function"], str(steps[-1][0].get("content")), record.repairs)
        record.raw = {"answer_generation": answer}  # The search tree beside it is large and unused.
        record.open_steps = len(steps)
        path = Path(record.file)
        return self._joined(f"{path.parent.name}/{_name(record)}", tools, [(record, step) for step in steps])

    def _step_rows(self, system: str, rows: list[Any]) -> list[Draft]:
        read = attempt(toolbench.tools_in_system, system)
        steps = []
        for file, position, repairs, messages in rows:
            turns = [{"from": "system", "value": system}, *messages]
            record = Record(file, position, {"conversations": turns}, repairs, open_steps=1)
            if isinstance(read, Dropped):
                self._ledger.drop(record, read)
            else:
                record.repairs |= read[1]
                steps.append((record, messages))
        return [] if isinstance(read, Dropped) else self._joined(_name(steps[0][0]), read[0], steps)

    def _joined(self, name: str, tools: tuple[Tool, ...], steps: list[tuple[Record, list[Json]]]) -> list[Draft]:
        good: list[Step] = []
        for record, messages in steps:
            turns = attempt(self._step, messages, record)
            if isinstance(turns, Dropped):
                self._ledger.drop_step(record, turns)
            else:
                good.append((record, turns))
        return join(name, tools, good, self._ledger)

    def _step(self, messages: list[Json], record: Record) -> tuple[Turn, ...]:
        turns = toolbench.read_step(messages, self._keep_retries, record.repairs)
        _check_order(Trace("", (), turns))
        return turns


def _check_order(trace: Trace) -> None:
    if not trace.targets:
        raise BadRecord("no_target", "no assistant turn to train on")
    if not any(turn.role == "user" and turn.content.strip() for turn in trace.turns[: trace.targets[0]]):
        raise BadRecord("no_query", "no user turn before the first target")
    for before, turn in zip((None, *trace.turns), trace.turns, strict=False):
        if turn.role == "tool" and not (before and (before.calls or before.role == "tool")):
            raise BadRecord("result_without_call", "a tool result follows no call")
