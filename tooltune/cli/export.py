"""`export` and `publish`."""

import argparse
from pathlib import Path
from typing import Any

from tooltune.cli.arguments import add_command
from tooltune.exporting.options import MAX_TASKS, Options


def add_export_commands(commands: Any) -> None:
    export = add_command(
        commands, "export", "export:export", "write a checked adapter, merged model or GGUF, with its card"
    )
    export.add_argument("run", metavar="RUN", help="a run folder, an adapter, or a base model")
    export.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")

    publish = add_command(commands, "publish", "export:publish", "upload an export to the Hugging Face Hub")
    publish.add_argument("run", metavar="RUN", help="a run folder, or a finished export")
    publish.add_argument("repo_id", metavar="REPO_ID")
    publish.add_argument("--public", action="store_true", help="the default is private")
    publish.add_argument("--dry-run", action="store_true", help="list what would be sent, and send nothing")
    for command in (export, publish):
        command.add_argument("--merge", action="store_true", help="merge the adapter into the base model")
        command.add_argument(
            "--tolerance", type=float, metavar="SHARE", help="of sample steps and tasks on which the export may differ"
        )
        command.add_argument(
            "--base-model", metavar="ORG/NAME", help="the public name of a base model in a local folder"
        )
        command.add_argument(
            "--gguf", metavar="TYPE", help="also write model.gguf and Ollama's Modelfile: f16, q8_0, q4_k_m, ..."
        )
        command.add_argument(
            "--traces", type=Path, metavar="FILE", help="check the export on these, and pin their tools for Ollama"
        )
        command.add_argument(
            "--max-tasks", type=int, default=MAX_TASKS, metavar="N", help=f"held-out tasks to play ({MAX_TASKS})"
        )
        command.add_argument("--no-pin-tools", action="store_true", help="keep your tools' text out of the Modelfile")
        command.add_argument("--no-runtime-check", action="store_true", help="do not start llama.cpp or Ollama")
        command.add_argument("--trust-remote-code", action="store_true", help="let the base model run its own code")


def _options(arguments: argparse.Namespace) -> Options:
    return Options(
        merge=arguments.merge,
        tolerance=arguments.tolerance,
        base_model=arguments.base_model,
        trust_remote_code=arguments.trust_remote_code,
        gguf=arguments.gguf,
        traces=arguments.traces,
        pin_tools=not arguments.no_pin_tools,
        max_tasks=arguments.max_tasks,
        check_runtimes=not arguments.no_runtime_check,
    )


def export(arguments: argparse.Namespace) -> None:
    from tooltune.exporting.export import export

    checks = export(arguments.run, arguments.output, _options(arguments))
    print(f"Wrote {arguments.output}. " + "\n".join(checks.lines()))


def publish(arguments: argparse.Namespace) -> None:
    from tooltune.exporting.publish import publish

    publish(arguments.run, arguments.repo_id, _options(arguments), arguments.public, arguments.dry_run)
