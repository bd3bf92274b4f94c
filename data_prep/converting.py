"""`convert`: runs the pipeline, and writes its traces, its rejects and its report."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tooltune.config import DataConfig
from tooltune.data_prep.audit import StepCounts, data_report
from tooltune.data_prep.ledger import Draft, Ledger
from tooltune.data_prep.pipeline import prepare
from tooltune.data_prep.sources import Source
from tooltune.errors import UsageError
from tooltune.messages.faults import BadRecord
from tooltune.trace import Json, Trace
from tooltune.utils.files import atomic_file, write_json, write_jsonl

# Gives the rows to write for one trace. It raises `BadRecord` for a trace that it cannot write.
RowWriter = Callable[[Trace], list[Json]]


@dataclass(frozen=True)
class ConvertedFiles:
    """Unless it is named, the rejects file stands beside the rows, and only if there are any rejects."""

    rows: Path
    named_rejects: Path | None = None
    report: Path | None = None

    @property
    def rejects(self) -> Path:
        return self.named_rejects or self._beside(".rejects.jsonl")

    @property
    def validation(self) -> Path:
        return self._beside(".validation.jsonl")

    def _beside(self, suffix: str) -> Path:
        is_device = self.rows.exists() and not self.rows.is_file()
        return (Path("converted") if is_device else self.rows).with_suffix(suffix)


@dataclass(frozen=True)
class Conversion:
    """`avoid` are the benchmark's queries, and `target` the name of the format that `write` writes, if any."""

    options: DataConfig
    write: RowWriter
    target: str | None = None
    seed: int = 0
    avoid: Sequence[str] = ()


class _NoRows(Exception):
    """Ends the write, so that no empty output appears."""


def convert(sources: Sequence[Source], outputs: ConvertedFiles, conversion: Conversion) -> Json:
    """Gives the data report."""
    _refuse_overwriting(sources, outputs, conversion.options)
    counts = StepCounts()
    with atomic_file(outputs.rejects) as rejects:
        ledger = Ledger(rejects, conversion.options.strict)
        drafts, held = prepare(sources, conversion.options, ledger, conversion.seed, conversion.avoid)
        with suppress(_NoRows):  # The rejects and the report still say why.
            write_jsonl(outputs.rows, _rows(drafts, conversion, ledger, counts))
            if held:
                write_jsonl(outputs.validation, _rows(held, conversion, ledger, counts))
    if not ledger.dropped and not ledger.steps_dropped and not outputs.named_rejects:
        outputs.rejects.unlink()
    report = data_report(ledger, counts) | {"validation_traces": len(held)}
    if outputs.report:
        write_json(outputs.report, report)
    ledger.require_some()
    counts.warn_of_empty_thoughts(conversion.target)
    return report


def _rows(drafts: Iterable[Draft], conversion: Conversion, ledger: Ledger, counts: StepCounts) -> Iterator[Json]:
    for draft in drafts:
        if conversion.target:
            draft.keep_only_chosen()
        try:
            rows = conversion.write(draft.trimmed())
        except BadRecord as bad:
            ledger.refuse_all(draft, bad.dropped)
            continue
        counts.add(ledger.keep(draft))
        yield from rows
    if not ledger.kept:
        raise _NoRows


def _refuse_overwriting(sources: Sequence[Source], outputs: ConvertedFiles, options: DataConfig) -> None:
    taken = {file.resolve() for source in sources for file in source.files}
    taken |= {file.resolve() for source in sources for file, why in source.skipped.items() if why != "rejects_file"}
    if options.tools:
        taken.add(Path(options.tools).expanduser().resolve())
    written = [outputs.rows, outputs.rejects, outputs.report, outputs.validation if options.validation else None]
    for path in filter(None, written):
        if path.resolve() in taken and not path.is_char_device():
            raise UsageError(f"{path} would be overwritten: it is an input, or another output. Write somewhere else.")
        taken.add(path.resolve())
