"""Read, repair, filter, mix and augment. The caller settles each draft with `Ledger.keep`."""

import heapq
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

from tooltune.config import Augment, DataConfig, Filters
from tooltune.data_prep.audit import notes
from tooltune.data_prep.augment import augment
from tooltune.data_prep.filters import TraceFilter
from tooltune.data_prep.ledger import Draft, Ledger
from tooltune.data_prep.reading import SourceReader
from tooltune.data_prep.redact import Redactor, VaultRedactor
from tooltune.data_prep.repair import repair
from tooltune.data_prep.repair.screening import screen
from tooltune.data_prep.sources import Source, resolve
from tooltune.data_prep.tool_lists import unredacted_tools
from tooltune.data_prep.validation import split
from tooltune.messages.faults import Dropped
from tooltune.trace import Json, Trace
from tooltune.utils.progress import shown

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadingRules:
    """What is redacted and filtered. A resumed run keeps the rules that it began with."""

    redactor: type[Redactor]
    trace_filter: type[TraceFilter]


TODAYS_RULES = ReadingRules(Redactor, TraceFilter)


def prepare(
    sources: Sequence[Source],
    options: DataConfig,
    ledger: Ledger,
    seed: int = 0,
    avoid: Sequence[str] = (),
    rules: ReadingRules = TODAYS_RULES,
) -> tuple[Iterable[Draft], list[Draft]]:
    """The training drafts and the validation drafts. It streams unless an option needs all the data.

    `avoid` are the benchmark's queries.
    """
    redactor = rules.redactor(ledger, options.redact)
    trace_filter = rules.trace_filter(options.filters, avoid)
    return _prepare(sources, options, _Cleaner(_reader(options, ledger), redactor, trace_filter, ledger), seed)


def _reader(options: DataConfig, ledger: Ledger) -> SourceReader:
    # With their secrets, which are redacted with each trace's own.
    return SourceReader(ledger, options.keep_retries, unredacted_tools(options.tools) if options.tools else None)


def _prepare(
    sources: Sequence[Source], options: DataConfig, cleaner: "_Cleaner", seed: int = 0
) -> tuple[Iterable[Draft], list[Draft]]:
    ledger = cleaner.ledger
    if options.tools and Path(options.tools).expanduser().is_file():
        sources = [_without_file(source, Path(options.tools).expanduser()) for source in sources]
    drafts: Iterable[Draft] = _mixed(sources, cleaner, ledger, seed)
    held: list[Draft] = []
    if options.limit:
        drafts = _sample(drafts, options.limit, Random(seed), ledger)
    if options.validation and (drafts := list(drafts)):
        drafts, held = split(drafts, options.validation, options.hold_out_tools, seed)
        if options.hold_out_tools:
            _hide_tools(drafts, held)
        ledger.added -= Counter("weighted_copy" for draft in held if not draft.records)
        held = [draft for draft in held if draft.records]
    if options.augment != Augment():
        drafts = augment(list(drafts), options.augment, seed, ledger)
    return drafts, held


def _without_file(source: Source, tool_list: Path) -> Source:
    """The tool list may lie in the folder of the logs. A file that is a source by itself holds records too."""
    others = tuple(file for file in source.files if not file.samefile(tool_list))
    return replace(source, files=others or source.files)


@dataclass(frozen=True)
class _Cleaner:
    reader: SourceReader
    redactor: Redactor
    trace_filter: TraceFilter
    ledger: Ledger

    def drafts(self, source: Source) -> Iterator[Draft]:
        """The source's drafts that have a step left to train on."""
        for draft in shown(self.reader.read(source), "Reading", "traces"):
            self.redactor.apply(draft)
            screen(draft, self.ledger)
            repair(draft, self.ledger)
            self.trace_filter.apply(draft, self.ledger)
            if draft.trace.targets:
                for record in draft.records.values():
                    record.raw = None  # Callers may hold every draft, and the trace says the same.
                yield draft


def _mixed(sources: Sequence[Source], cleaner: _Cleaner, ledger: Ledger, seed: int) -> Iterator[Draft]:
    """Each source's drafts, as often as its weight asks."""
    for number, source in enumerate(sources):
        rng = Random(f"{seed}:{number}")
        drafts: Iterable[Draft] = cleaner.drafts(source)
        if source.limit:
            drafts = _sample(drafts, source.limit, rng, ledger)
        for draft in drafts:
            uses = int(source.weight)
            if rng.random() < source.weight % 1:
                uses += 1
            if not uses:
                ledger.refuse_all(draft, Dropped("down_weighted"))
                continue
            draft.source = number
            copies = [Draft(replace(draft.trace, id=f"{draft.trace.id}+{n}"), {}, number) for n in range(1, uses)]
            ledger.added.update(["weighted_copy"] * len(copies))
            yield from (draft, *copies)


def _sample(drafts: Iterable[Draft], limit: int, rng: Random, ledger: Ledger) -> list[Draft]:
    """A seeded sample in input order. The first rows of a file are often not typical of it."""
    kept: list[tuple[float, int, Draft]] = []
    for number, draft in enumerate(drafts):
        heapq.heappush(kept, (rng.random(), number, draft))
        if len(kept) > limit:
            ledger.refuse_all(heapq.heappop(kept)[2], Dropped("over_limit"))
    return [draft for _, _, draft in sorted(kept, key=lambda entry: entry[1])]


def _hide_tools(train: Sequence[Draft], held: Sequence[Draft]) -> None:
    """A held-out tool may not be seen in training even as a tool that goes unused."""
    hidden = {call.name for draft in held for turn in draft.trace.turns for call in turn.calls}
    for draft in train:
        tools = tuple(tool for tool in draft.trace.tools if tool.name not in hidden)
        if len(tools) < len(draft.trace.tools):
            draft.trace = draft.trace.with_tools(tools)
            draft.note("held_out_tool_removed")


def read_traces(paths: Any, tools: str | None = None) -> tuple[list[Trace], Json]:
    """The traces in any supported files, repaired and checked, and the data report."""
    return _read_all(resolve(paths), DataConfig(tools=tools), Redactor)


def traces_at(paths: Any, tools: str | None = None) -> list[Trace]:
    """The traces of an evaluation set, of seeds or of few-shot examples. A folder's held-out files are read too.

    Their secrets become stand-ins, for which a live tool is given the real value.
    """
    return _read_and_warn(paths, DataConfig(tools=tools))


def tasks_at(paths: Any, tools: str | None) -> list[Trace]:
    """As `traces_at`, but a step that an earlier task has too is still the model's to take."""
    return _read_and_warn(paths, DataConfig(tools=tools, filters=Filters(duplicates=False)))


def _read_and_warn(paths: Any, options: DataConfig) -> list[Trace]:
    sources = resolve(paths, whole=True)
    names = ", ".join(source.name for source in sources)  # `paths` may be the records themselves, secrets and all.
    traces, report = _read_all(sources, options, VaultRedactor)
    if report["steps_dropped"] or report["dropped"]:
        log.warning("Left out of %s: records %s, steps %s.", names, report["dropped"], report["steps_dropped"])
    if redacted := report["repaired"].get("api_key_redacted"):
        log.info("Redacted secrets in %d records of %s.", redacted, names)
    return traces


def _read_all(sources: Sequence[Source], options: DataConfig, redactor: type[Redactor]) -> tuple[list[Trace], Json]:
    ledger = Ledger()
    cleaner = _Cleaner(_reader(options, ledger), redactor(ledger, options.redact), TraceFilter(options.filters), ledger)
    drafts, _ = _prepare(sources, options, cleaner)
    traces = [ledger.keep(draft) for draft in drafts]
    ledger.require_some()
    for line in notes(ledger):
        log.warning("%s", line)
    return traces, ledger.report()
