"""`inspect`: the data report, with token counts and labelled examples."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text

from tooltune.config import DataConfig, Filters, ModelConfig, TargetConfig
from tooltune.data_prep.audit import StepCounts, data_report
from tooltune.data_prep.filters import TraceFilter
from tooltune.data_prep.ledger import Ledger
from tooltune.data_prep.pipeline import prepare
from tooltune.data_prep.sources import Source
from tooltune.errors import UsageError
from tooltune.trace import Json, Trace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inspection:
    """With no `model`, tokens are counted by the default one's tokenizer, if it can be had."""

    options: DataConfig
    target: TargetConfig
    model: str | None = None
    seed: int = 0
    show: int = 0


def inspect(sources: Sequence[Source], job: Inspection, queries: Sequence[str]) -> tuple[Json, list[tuple[str, Text]]]:
    """The report, and the first examples by their traces' ids. `queries` are the benchmark's."""
    ledger = Ledger(strict=job.options.strict)
    drafts, _ = prepare(sources, job.options, ledger, job.seed, queries if job.options.decontaminate else ())
    traces = [ledger.keep(draft) for draft in drafts]
    ledger.require_some()
    counts = StepCounts(traces)
    counts.warn_of_empty_thoughts(job.target.name)
    report = data_report(ledger, counts)
    if queries:
        trace_filter = TraceFilter(Filters(), queries)
        overlapping = sum(trace_filter.overlap(trace) is not None for trace in traces)
        report["overlap"] = {"traces": overlapping, "share": round(overlapping / len(traces), 4)}
    report["tokens"], shown = _tokenised(traces, job)
    return report, shown


def _tokenised(traces: list[Trace], job: Inspection) -> tuple[Json, list[tuple[str, Text]]]:
    # These take seconds to import, and a mistake in the data should be reported first.
    from tooltune.inference.adapters import ModelSpec
    from tooltune.inference.tokenizers import load_format
    from tooltune.training.data import preview
    from tooltune.training.data.datum import join_steps
    from tooltune.training.data.tokenize import tokenise

    try:
        tokenizer, fmt = load_format(ModelSpec(ModelConfig(job.model) if job.model else ModelConfig(), job.target))
    except UsageError as error:
        if job.model or job.show:
            raise
        log.warning("Tokens are not counted. %s", error)
        return {}, []
    steps = tokenise(traces, fmt, tokenizer)
    dataset = [join_steps([step for step in each.values() if step.prompt]) for each in steps]
    pairs = [(trace.id, tokens) for trace, encoded in zip(traces, dataset, strict=True) for tokens in encoded.datums]
    shown = [(name, preview.labelled_text(tokens, tokenizer)) for name, tokens in pairs[: max(0, job.show)]]
    return preview.token_figures(dataset) if pairs else {}, shown
