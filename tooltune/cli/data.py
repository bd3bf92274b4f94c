"""`convert`, `inspect` and `synth`."""

import argparse
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tooltune.config import Augment, DataConfig, Filters, ModelConfig, TargetConfig
from tooltune.data_prep.audit import StepCounts
from tooltune.data_prep.filters import Sieve
from tooltune.data_prep.ledger import Draft, Ledger
from tooltune.data_prep.pipeline import prepare
from tooltune.data_prep.sources import resolve
from tooltune.data_prep.synth import sets
from tooltune.errors import UsageError
from tooltune.files import atomic_file, write_json, write_jsonl
from tooltune.formats import ArrayFormat, Frame
from tooltune.reporting import data_tables, tables
from tooltune.scoring import bfcl
from tooltune.trace import Json, Trace

log = logging.getLogger(__name__)

# Rows are written for no tokenizer in particular, so the control tokens of the common templates are escaped.
_COMMON_CONTROL = (
    "<|im_start|> <|im_end|> <|endoftext|> <|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> "
    "<|eot_id|> <start_of_turn> <end_of_turn> <bos> <eos> [INST] [/INST]"
)


def _options(arguments: argparse.Namespace, **more: Any) -> DataConfig:
    filters = Filters(
        not arguments.keep_duplicates,
        arguments.drop_repeated_calls,
        arguments.drop_error_results,
        arguments.drop_ungrounded_numbers,
    )
    augment = Augment(
        arguments.mask, arguments.no_call, arguments.distractors, arguments.shuffle_tools, arguments.off_topic
    )
    return DataConfig(
        limit=arguments.limit,
        keep_retries=arguments.keep_retries,
        redact=not arguments.keep_keys,
        filters=filters,
        augment=augment,
        **more,
    )


def convert(arguments: argparse.Namespace) -> None:
    sources, output = resolve(arguments.inputs), arguments.output
    options = _options(arguments, validation=arguments.validation, hold_out_tools=arguments.hold_out_tools)
    beside = output if output.is_file() or not output.exists() else Path("converted")
    rejects_path, held_path = (
        arguments.rejects or beside.with_suffix(".rejects.jsonl"),
        beside.with_suffix(".validation.jsonl"),
    )
    written = [path for path in (output, rejects_path, arguments.report, options.validation and held_path) if path]
    taken = {file.resolve() for source in sources for file in source.files}
    for path in written:
        if path.resolve() in taken and not path.is_char_device():
            raise UsageError(f"{path} would be overwritten: it is an input, or another output. Write somewhere else.")
        taken.add(path.resolve())
    target = TargetConfig(arguments.target or "json", arguments.trigger)
    fmt = ArrayFormat(Frame(control=_COMMON_CONTROL.split()), target.trigger if target.name == "hybrid" else "")
    avoid, counts = bfcl.queries(arguments.bfcl_dir) if arguments.decontaminate else [], StepCounts()

    def rows(drafts: Iterable[Draft]) -> Iterator[Json]:
        for trace in map(ledger.keep, drafts):
            counts.add(trace)
            yield from fmt.rows(trace) if arguments.target else [trace.to_json()]
        if not ledger.kept:
            raise _NothingKept

    with atomic_file(rejects_path) as rejects:
        ledger = Ledger(rejects, arguments.strict)
        drafts, held = prepare(sources, options, ledger, arguments.seed, avoid)
        with suppress(_NothingKept):  # The rejects and the report still say why.
            write_jsonl(output, rows(drafts))
        if held:
            write_jsonl(held_path, rows(held))
    if not ledger.dropped and not ledger.steps_dropped and not arguments.rejects:
        rejects_path.unlink()
    report = ledger.report() | {"validation_traces": len(held), "shares": counts.shares()}
    if arguments.report:
        write_json(arguments.report, report)
    ledger.require_some()
    counts.warn_of_empty_thoughts(arguments.target)
    print(
        data_tables.data_summary(report),
        f"Wrote {output}." + (f" Rejects: {rejects_path}." if rejects_path.exists() else ""),
    )


class _NothingKept(Exception):
    """Ends the write, so that no empty output appears."""


def inspect(arguments: argparse.Namespace) -> None:
    ledger, queries = Ledger(strict=arguments.strict), bfcl.queries(arguments.bfcl_dir)
    drafts, _ = prepare(
        resolve(arguments.inputs), _options(arguments), ledger, arguments.seed, queries * arguments.decontaminate
    )
    traces = [ledger.keep(draft) for draft in drafts]
    ledger.require_some()
    counts, sieve = StepCounts(traces), Sieve(Filters(), queries)
    counts.warn_of_empty_thoughts(arguments.target)
    report = ledger.report() | {"shares": counts.shares()}
    if queries:
        overlapping = sum(sieve.overlap(trace) is not None for trace in traces)
        report["overlap"] = {"traces": overlapping, "share": round(overlapping / len(traces), 4)}
    report["tokens"], shown = _tokenised(traces, arguments)
    if arguments.report:
        write_json(arguments.report, report)
    data_tables.show_audit(report)
    for name, text in shown:
        print(f"\n--- {name}")
        tables.console().print(text, soft_wrap=True)


def _tokenised(traces: list[Trace], arguments: argparse.Namespace) -> tuple[Json, list[Any]]:
    from tooltune.generation.adapters import ModelSpec
    from tooltune.generation.tokenizers import load_format
    from tooltune.training import examples, preview

    model = ModelConfig(arguments.model) if arguments.model else ModelConfig()
    try:
        tokenizer, fmt = load_format(ModelSpec(model, TargetConfig(arguments.target, arguments.trigger)))
    except UsageError as error:
        if arguments.model or arguments.show:
            raise
        log.warning("Tokens are not counted. %s", error)
        return {}, []
    steps = examples.tokenise(traces, fmt, tokenizer)
    dataset = [examples.join_steps([step for step in each.values() if step.prompt]) for each in steps]
    pairs = [(trace.id, tokens) for trace, encoded in zip(traces, dataset, strict=True) for tokens in encoded.sequences]
    shown = [(name, preview.labelled_text(tokens, tokenizer)) for name, tokens in pairs[: max(0, arguments.show)]]
    return preview.token_figures(dataset) if pairs else {}, shown


def synth(arguments: argparse.Namespace) -> None:
    write_jsonl(arguments.output, sets.records(arguments.set, arguments.count, arguments.seed))
    print(f"Wrote {arguments.count} synthetic traces to {arguments.output}.")
