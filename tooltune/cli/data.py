"""`convert`, `inspect` and `synth`."""

import argparse
import json
from pathlib import Path

from tooltune.config import Augment, DataConfig, Filters, TargetConfig
from tooltune.data_prep import converting
from tooltune.data_prep.ledger import NothingKept
from tooltune.data_prep.sources import resolve
from tooltune.data_prep.synth import sets
from tooltune.envs import bfcl
from tooltune.errors import UsageError
from tooltune.reporting import data_tables
from tooltune.trace import Json
from tooltune.utils.files import write_json, write_jsonl


def _options(arguments: argparse.Namespace) -> DataConfig:
    filters = Filters(
        duplicates=not arguments.keep_duplicates,
        repeated_calls=arguments.drop_repeated_calls,
        error_results=arguments.drop_error_results,
        ungrounded_numbers=arguments.drop_ungrounded_numbers,
    )
    augment = Augment(
        mask=arguments.mask,
        no_call=arguments.no_call,
        distractors=arguments.distractors,
        shuffle_tools=arguments.shuffle_tools,
        off_topic=arguments.off_topic,
    )
    return DataConfig(
        tools=arguments.tools,
        limit=arguments.limit,
        strict=arguments.strict,
        keep_retries=arguments.keep_retries,
        redact=not arguments.keep_keys,
        decontaminate=arguments.decontaminate,
        validation=getattr(arguments, "validation", 0.0),
        hold_out_tools=getattr(arguments, "hold_out_tools", False),
        filters=filters,
        augment=augment,
    )


def _row_writer(arguments: argparse.Namespace) -> converting.RowWriter:
    if arguments.target is None:
        if arguments.model:
            raise UsageError("Traces are the same for every model. Add --target, or take --model away.")
        return lambda trace: [trace.to_json()]
    target = TargetConfig(arguments.target, arguments.trigger)
    if arguments.model is None:
        from tooltune.formats.rows import row_writer

        return row_writer(target.name, target.trigger)
    from tooltune.training.model_rows import row_writer_for

    return row_writer_for(arguments.model, target)


def convert(arguments: argparse.Namespace) -> None:
    sources = resolve(arguments.inputs)
    outputs = converting.ConvertedFiles(arguments.output, arguments.rejects, arguments.report)
    conversion = converting.Conversion(
        options=_options(arguments),
        write=_row_writer(arguments),
        target=arguments.target,
        seed=arguments.seed,
        avoid=bfcl.queries(arguments.bfcl_dir) if arguments.decontaminate else [],
    )
    report = converting.convert(sources, outputs, conversion)
    rejects = f" Rejects: {outputs.rejects}." if outputs.rejects.exists() else ""
    print(data_tables.data_summary(report), f"Wrote {outputs.rows}.{rejects}", sep="\n")


def inspect(arguments: argparse.Namespace) -> None:
    from tooltune.reporting import tables
    from tooltune.training import inspecting

    target = TargetConfig(arguments.target, arguments.trigger)
    job = inspecting.Inspection(_options(arguments), target, arguments.model, arguments.seed, arguments.show)
    if arguments.draft_tools and arguments.draft_tools.exists():
        raise UsageError(f"{arguments.draft_tools} exists, and may hold your corrections. Name a new file.")
    try:
        report, shown = inspecting.inspect(resolve(arguments.inputs), job, bfcl.queries(arguments.bfcl_dir))
    except NothingKept as nothing:
        if "drafted_tools" not in nothing.report:
            raise
        print(data_tables.data_summary(nothing.report))
        if arguments.report:
            write_json(arguments.report, nothing.report)
        _show_draft(nothing.report, arguments.draft_tools)
        if not arguments.draft_tools:
            raise
        return
    if arguments.report:
        write_json(arguments.report, report)
    data_tables.show_audit(report)
    for name, text in shown:
        print(f"\n--- {name}")
        tables.console().print(text, soft_wrap=True)
    _show_draft(report, arguments.draft_tools)


def _show_draft(report: Json, path: Path | None) -> None:
    tools = report.get("drafted_tools")
    advice = "It shows only what was called. Add descriptions and what is missing, and pass it as --tools."
    if tools and path:
        write_json(path, tools)
        print(f"Wrote a draft of {len(tools)} tools to {path}. {advice}")
    elif tools:
        print(f"A draft of the tools that the log does not list. {advice}\n{json.dumps(tools, ensure_ascii=False)}")
    elif path:
        print(f"No record makes calls without a tool list, so {path} was not written.")


def synth(arguments: argparse.Namespace) -> None:
    write_jsonl(arguments.output, sets.records(arguments.set, arguments.count, arguments.seed))
    print(f"Wrote {arguments.count} synthetic traces to {arguments.output}.")
