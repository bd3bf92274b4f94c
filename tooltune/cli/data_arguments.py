"""The arguments of `convert`, `inspect` and `synth`."""

import argparse
from pathlib import Path
from typing import Any

from tooltune.cli.arguments import TOOLS_HELP, add_command, count

_TARGETS = ["json", "hybrid", "hermes", "native"]


def _add_reading(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    options = "@weight=W, @limit=N, @split=NAME or @config=NAME"
    add("inputs", nargs="+", metavar="INPUT", help=f"file, folder, glob or Hub dataset; may end in {options}")
    add("--tools", metavar="TOOLS", help=f"for records that list none: {TOOLS_HELP}; or schemas in FILE.json")
    add("--report", type=Path, metavar="FILE", help="write the data report as JSON")
    add("--strict", action="store_true", help="stop at the first bad record")
    add("--limit", type=count, metavar="N", help="keep a seeded sample of N traces")
    add("--seed", type=int, default=0)
    add("--trigger", default="Action:", help="what ends the thought in hybrid")
    add("--keep-retries", action="store_true", help="keep ToolBench's retry messages")
    add("--keep-duplicates", action="store_true")
    add("--keep-keys", action="store_true", help="do not redact likely API keys")
    add("--drop-repeated-calls", action="store_true")
    add("--drop-error-results", action="store_true", help="do not train on calls whose result was an error")
    add("--drop-ungrounded-numbers", action="store_true", help="do not train on numbers that appear nowhere earlier")
    add("--decontaminate", action="store_true", help="drop queries that overlap BFCL")
    add("--bfcl-dir", metavar="DIR", help="BFCL's data, for a machine with no package index")
    add("--mask", type=float, default=0.0, metavar="SHARE", help="give this share of traces random tool names")
    add("--no-call", type=float, default=0.0, metavar="SHARE", help="add no-call copies of this share of traces")
    add("--off-topic", type=float, default=0.0, metavar="SHARE", help="add no-call copies with another trace's query")
    add("--distractors", type=int, default=0, metavar="N", help="add N tools from other traces")
    add("--shuffle-tools", action="store_true")


def add_data_commands(commands: Any) -> None:
    command = add_command(commands, "convert", "data:convert", "write checked traces, or training rows")
    add = command.add_argument
    add("-o", "--output", type=Path, required=True, metavar="OUT.jsonl")
    add("--target", choices=_TARGETS, help="write prompt and completion rows in this format")
    add("--model", help="with --target: keep only what this model's chat template can render")
    add("--rejects", type=Path, metavar="FILE", help="where dropped records go (default: OUT.rejects.jsonl)")
    add("--validation", type=float, default=0.0, metavar="SHARE", help="hold this share out in OUT.validation.jsonl")
    add("--hold-out-tools", action="store_true", help="validate on tools that training never sees")
    _add_reading(command)

    command = add_command(commands, "inspect", "data:inspect", "audit the data, and show examples with their labels")
    command.add_argument("--show", type=int, default=0, metavar="N", help="print N examples")
    command.add_argument("--draft-tools", type=Path, metavar="FILE", help="write a tool list for logs that have none")
    command.add_argument("--target", choices=[*_TARGETS, "auto"], default="auto")
    command.add_argument("--model", help="whose tokenizer counts the tokens (default: granite-4.0-350m)")
    _add_reading(command)

    add = add_command(commands, "synth", "data:synth", "write synthetic traces").add_argument
    add("-o", "--output", type=Path, required=True, metavar="OUT.jsonl")
    add("-n", "--count", type=count, default=1000, help="number of traces (default: 1000)")
    add("--seed", type=int, default=0)
    sets = ["traces", "decisions", "toolbench", "python", "calculator"]
    add("--set", choices=sets, default="traces", help="toolbench writes step rows")
