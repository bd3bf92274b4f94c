"""The accounts: every record read ends up kept, or dropped with a reason."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from tooltune.data_prep.tool_drafts import ToolDrafts
from tooltune.errors import UsageError
from tooltune.messages.faults import Dropped
from tooltune.redaction import MAX_TEXT_CHARS, redacted_record
from tooltune.trace import Json, Trace

# Sound records that an option or the source's own marks leave out. `strict` does not stop at these.
BY_CHOICE = {
    "duplicate",
    "repeated_call",
    "error_result",
    "ungrounded_number",
    "bfcl_overlap",
    "give_up",
    "marked_invalid",
    "forced_choice",
    "not_a_model_call",
    "over_limit",
    "down_weighted",
}
# Sampling leaves these out, and there is nothing to see in them.
_NOT_WRITTEN = {"over_limit", "down_weighted"}
_UNREAD_CALL = {
    *("no_tool_list", "invalid_tools", "tool_not_defined", "invalid_call", "unreadable_arguments"),
    *("unknown_notation", "missing_result", "result_without_call", "unknown_key", "unknown_part", "lost_call"),
}
# What the user can do about a reason, where its name does not say.
MENDS = {
    "too_long": "Raise trainer.max_length, or shorten the longest texts.",
    "no_tool_list": (
        "Give the tools with --tools FILE, or data.tools=FILE in training. "
        "`tooltune inspect --draft-tools FILE` drafts them from the calls."
    ),
    "forced_choice": "Such a reply shows no choice of the model's. To train on it anyway, take tool_choice out.",
    "no_content": "Export the model calls with their messages. The logger may have to be told to capture them.",
    "not_text": "tooltune trains on text only. Take images, sound and files out of the messages.",
    "not_a_pair": "method=dpo needs rows with chosen and rejected, such as `tooltune sample --pairs` writes.",
    "unknown_format": "docs/data.md lists the formats that tooltune reads.",
    "not_a_model_call": "Export the spans or runs of the model's own calls.",
}


@dataclass(eq=False, slots=True)
class Record:
    """One unit of input. It is kept if at least one of its steps stays a target."""

    file: str
    position: str
    raw: Any = None
    repairs: set[str] = field(default_factory=set)
    open_steps: int = 0
    kept: bool = False
    in_rejects: bool = False
    # The agent whose log it was rewritten from, if any.
    source: str | None = None

    @property
    def name(self) -> str:
        """The id of a trace that has none of its own."""
        return f"{Path(self.file).stem}:{self.position.split()[-1]}"


@dataclass
class Draft:
    """A trace on its way through the pipeline, with the record behind each target turn."""

    trace: Trace
    records: dict[int, Record]
    source: int = 0

    def note(self, repair: str) -> None:
        """Counts a change against every record behind the trace."""
        for record in self.records.values():
            record.repairs.add(repair)

    def keep_only_chosen(self) -> None:
        """Makes a preference pair a plain trace, for a use that has no place for its rejected side."""
        if self.trace.rejected:
            self.note("rejected_side_not_used")
            self.trace = replace(self.trace, rejected=None)

    def trimmed(self) -> Trace:
        """Without the turns after the last target, other than its results."""
        end = self.trace.targets[-1] + 1
        while end < len(self.trace.turns) and self.trace.turns[end].role == "tool":
            end += 1
        if end < len(self.trace.turns):
            self.note("turns_after_last_target_removed")
        return replace(self.trace, turns=self.trace.turns[:end])


class NothingKept(UsageError):
    """No record is left. `report` still says what became of them."""

    def __init__(self, message: str, report: Json) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        """Rank zero sends its error to the others."""
        return type(self), (str(self), self.report)


class Ledger:
    """Counts what becomes of each record, and writes each drop to `rejects`, without its secrets."""

    def __init__(self, rejects: IO[str] | None = None, strict: bool = False) -> None:
        self._rejects = rejects
        self._strict = strict
        self.read = 0
        self.kept = 0
        self.traces = 0
        self.steps = 0
        self.call_steps = 0
        self.call_steps_dropped = 0
        self.dropped: Counter[str] = Counter()
        self.repaired: Counter[str] = Counter()
        self.steps_dropped: Counter[str] = Counter()
        self.formats: Counter[str] = Counter()
        self.added: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.skipped: Counter[str] = Counter()
        self.left_out: dict[str, str] = {}
        # As `tool.argument`: those that a table holds as null, which may mean that they were not given.
        self.unsure_nulls: set[str] = set()
        self.unlisted_tools = ToolDrafts()

    def leave_out(self, name: str, why: str) -> None:
        """Notes a file, or a key in one, that is not read at all."""
        self.skipped[why] += 1
        self.left_out[name] = why

    def drop(self, record: Record, why: Dropped) -> None:
        self._mention(record, why, "record")
        self.dropped[why.reason] += 1
        # A record that no reader took whole has no steps to count. These reasons say that it made a call.
        self.call_steps_dropped += why.reason in _UNREAD_CALL

    def drop_step(self, record: Record, why: Dropped) -> None:
        """Counts a step that is no longer a target. The record goes with its last step."""
        record.open_steps -= 1
        self.steps_dropped[why.reason] += 1
        if record.open_steps or record.kept:
            record.repairs.add("step_not_trained")
            self._mention(record, why, "step")
            self._settle(record)
        else:
            self.drop(record, why)

    def refuse(self, draft: Draft, reasons: Mapping[int, Dropped]) -> None:
        """Turns these steps of a draft, given by their places, into history."""
        if not reasons:
            return
        turns = list(draft.trace.turns)
        for index, why in reasons.items():
            if record := draft.records.pop(index, None):
                if why.reason not in BY_CHOICE and (turns[index].calls or why.reason == "call_as_text"):
                    self.call_steps_dropped += 1
                if record.raw is None and why.reason not in _NOT_WRITTEN and self._shows(why):
                    record.raw = replace(draft.trace, turns=tuple(turns[: index + 1])).to_json()
                self.drop_step(record, why)
            else:
                self.steps_dropped[f"{why.reason}_in_added_trace"] += 1
            turns[index] = replace(turns[index], weight=0)
        draft.trace = replace(draft.trace, turns=tuple(turns))

    def refuse_all(self, draft: Draft, why: Dropped) -> None:
        self.refuse(draft, dict.fromkeys(draft.trace.targets, why))

    def keep(self, draft: Draft) -> Trace:
        """Counts the draft as kept, and gives its trace."""
        trace = draft.trimmed()
        self.call_steps += sum(bool(trace.turns[index].calls) for index in draft.records)
        self.traces += 1
        self.steps += len(trace.targets)
        for record in draft.records.values():
            record.open_steps -= 1
            record.kept = True
            self._settle(record)
        return trace

    def _settle(self, record: Record) -> None:
        if record.kept and not record.open_steps:
            self.kept += 1
            self.repaired.update(sorted(record.repairs))
            for repair in record.repairs:
                self.examples.setdefault(repair, f"{record.file}, {record.position}")

    def _shows(self, why: Dropped) -> bool:
        """Whether this drop is written, raised, or the first of its kind."""
        written = self._rejects is not None and why.reason not in _NOT_WRITTEN
        return written or self._stops_at(why) or why.reason not in self.examples

    def _stops_at(self, why: Dropped) -> bool:
        return self._strict and why.reason not in BY_CHOICE

    def _mention(self, record: Record, why: Dropped, scope: str) -> None:
        if not self._shows(why):
            return
        # A long trace may lose hundreds of steps, and its record is not written again for each.
        is_shown = scope == "record" or not record.in_rejects
        shown, detail = _fit_to_show(record.raw if is_shown or why.detail else None, why.detail)
        where = f"{record.file}, {record.position}" + (f": {detail}" if detail else "")
        if self._stops_at(why):
            mend = MENDS.get(why.reason, "Mend that record, or turn strict off to drop it.")
            raise UsageError(f"{why.reason} in {where}. {mend}")
        self.examples.setdefault(why.reason, where.encode(errors="replace").decode())
        if self._rejects and why.reason not in _NOT_WRITTEN:
            row: Json = {"file": record.file, "position": record.position, "reason": why.reason, "detail": detail}
            row |= {"scope": scope, "record": shown if is_shown else None}
            record.in_rejects = True
            # ASCII, because a rejected record may hold bytes that are not text.
            self._rejects.write(json.dumps(row) + "\n")

    def require_some(self) -> None:
        """Raises if nothing was kept, with the commonest reason."""
        if self.kept:
            return
        if not self.read:
            raise UsageError("The input holds no records. Give a file of tool-use conversations.")
        # Most spans of a trace are not a model's, or repeat one. The cause lies with the others.
        reason, count = max(
            self.dropped.items(), key=lambda each: (each[0] not in ("not_a_model_call", "duplicate"), each[1])
        )
        mend = MENDS.get(reason, "Check that this is the file you meant, and that it is whole.")
        message = f"No record is left of {self.read}: {count} were {reason} ({self.examples[reason]}). {mend}"
        raise NothingKept(message, self.report())

    def report(self) -> Json:
        counters = ("dropped", "repaired", "steps_dropped", "added", "formats", "skipped")
        return {
            "read": self.read,
            "kept": self.kept,
            **{name: dict(getattr(self, name).most_common()) for name in counters},
            "traces": self.traces,
            "steps": self.steps,
            "examples": self.examples,
            "left_out": self.left_out,
            **({"drafted_tools": drafted} if (drafted := self.unlisted_tools.to_json()) else {}),
        }


def _fit_to_show(raw: Any, detail: str) -> tuple[Any, str]:
    """The record and the words about it, without secrets. A record past the size limit is not shown."""
    text = json.dumps(raw, default=str)
    return redacted_record(json.loads(text) if len(text) <= MAX_TEXT_CHARS else None, detail)
