"""Every command's arguments and help."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

_KEYS = """main keys:
  model.name=ID_OR_FOLDER   or a preset: model=smollm2-135m, qwen3-1.7b, llama-3.2-1b, gemma-3-1b, ...
  data.path=PATH            a file, folder, glob or Hub dataset, or a [list,of,them]; data.limit=N
  target=json|hybrid|native
  lora.*  trainer.*         any option of PEFT's LoraConfig or TRL's SFTConfig
  eval.categories=[...]  eval.limit=N  eval.split=dev|test|all  eval.guided=off|json|schema
  eval.path=FILE  eval.shots=K  eval.endpoint.url=URL  eval=none
  tracker=wandb  seed=N  output_dir=DIR  resume=RUN  dry_run=true
"""
_MODEL = "a run folder, an adapter, an export, or ORG/NAME on the Hub"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _command(commands: Any, name: str, handler: str, summary: str, **options: Any) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **options)
    command.set_defaults(handler=handler)
    return command


def _add_recipe_commands(commands: Any) -> None:
    for name, first, summary in (
        ("train", "RECIPE", "read traces, train a LoRA adapter, score each epoch, save"),
        ("eval", "RUN_OR_ADAPTER", "score a base model, an adapter or an endpoint"),
        ("toolformer", "RECIPE", "annotate plain text with calls, train on it, score"),
    ):
        keys = _KEYS + "  toolformer.text=FILE  toolformer.tools=[calculator,calendar,search,FILE.py]\n" * (
            name == "toolformer"
        )
        usage = f"tooltune {name} [{first}] [key=value ...] [-m]"
        command = _command(
            commands,
            name,
            "jobs:run",
            summary,
            usage=usage,
            epilog=keys,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
        command.add_argument("--cfg", choices=["job", "hydra", "all"], help="print the composed config and exit")
    command = _command(
        commands,
        "study",
        "jobs:run",
        "train and score several arms on the same items, and test claims about them",
        usage="tooltune study RECIPE [key=value ...]",
        epilog="It takes the keys of `train`. Repeat the command with the same output_dir to go on after a stop.",
    )
    command.add_argument("--cfg", choices=["job"], help="print the composed config and exit")
    command.set_defaults(multirun=False)
    command = _command(commands, "recipes", "recipes:show", "list the recipes, or print one")
    command.add_argument("name", nargs="?")


def _add_reading(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "inputs", nargs="+", metavar="INPUT", help="file, folder, glob or Hub dataset; may end in @weight=W or @limit=N"
    )
    add("--report", type=Path, metavar="FILE", help="write the data report as JSON")
    add("--strict", action="store_true", help="stop at the first bad record")
    add("--limit", type=_count, metavar="N", help="keep a seeded sample of N traces")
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


def _add_data_commands(commands: Any) -> None:
    command = _command(commands, "convert", "data:convert", "write checked traces, or training rows")
    add = command.add_argument
    add("-o", "--output", type=Path, required=True, metavar="OUT.jsonl")
    add("--target", choices=["json", "hybrid"], help="write prompt and completion rows in this format")
    add("--rejects", type=Path, metavar="FILE", help="where dropped records go (default: OUT.rejects.jsonl)")
    add("--validation", type=float, default=0.0, metavar="SHARE", help="hold this share out in OUT.validation.jsonl")
    add("--hold-out-tools", action="store_true", help="validate on tools that training never sees")
    _add_reading(command)

    command = _command(commands, "inspect", "data:inspect", "audit the data, and show examples with their labels")
    command.add_argument("--show", type=int, default=0, metavar="N", help="print N examples")
    command.add_argument("--target", choices=["json", "hybrid", "native"], default="json")
    command.add_argument("--model", help="whose tokenizer counts the tokens (default: SmolLM2-135M-Instruct)")
    _add_reading(command)

    add = _command(commands, "synth", "data:synth", "write synthetic traces").add_argument
    add("-o", "--output", type=Path, required=True, metavar="OUT.jsonl")
    add("-n", "--count", type=_count, default=1000, help="number of traces (default: 1000)")
    add("--seed", type=int, default=0)
    sets = ["traces", "decisions", "toolbench", "python", "calculator"]
    add("--set", choices=sets, default="traces", help="toolbench writes step rows")


def _add_result_commands(commands: Any) -> None:
    add = _command(commands, "score", "results:score", "BFCL verdicts for anyone's outputs, with no model").add_argument
    add("predictions", type=Path, metavar="PREDICTIONS.jsonl")
    add("-o", "--output", type=Path, metavar="VERDICTS.jsonl")
    add("--target", choices=["json", "hybrid"], help="parse each row's text in this format")
    add("--trigger", default="Action:")
    add("--bfcl-dir", metavar="DIR", help="a BFCL data folder, V4 or V2")

    add = _command(commands, "report", "results:report", "compare runs on one HTML page").add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="run folders, or the folder of a sweep")
    add("-o", "--output", type=Path, default=Path("report.html"), metavar="FILE.html")


def _add_shipping_commands(commands: Any) -> None:
    export = _command(commands, "export", "shipping:export", "write a checked adapter or merged model, with its card")
    export.add_argument("run", metavar="RUN")
    export.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")

    publish = _command(commands, "publish", "shipping:publish", "upload an export to the Hugging Face Hub")
    publish.add_argument("run", metavar="RUN", help="a run folder, or a finished export")
    publish.add_argument("repo_id", metavar="REPO_ID")
    publish.add_argument("--public", action="store_true", help="the default is private")
    publish.add_argument("--dry-run", action="store_true", help="list what would be sent, and send nothing")
    for command in (export, publish):
        command.add_argument("--merge", action="store_true", help="merge the adapter into the base model")
        command.add_argument(
            "--tolerance", type=float, metavar="SHARE", help="of sample prompts whose calls may differ"
        )
        command.add_argument(
            "--base-model", metavar="ORG/NAME", help="the public name of a base model in a local folder"
        )

    serve = _command(commands, "serve", "shipping:serve", "an OpenAI-compatible server")
    serve.add_argument("run", metavar="RUN", help=_MODEL)
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--api-key", help="require this key (default: the variable TOOLTUNE_API_KEY, if set)")
    serve.add_argument("--max-queue", type=_count, default=32, metavar="N", help="requests in hand before 429")
    serve.add_argument("--max-request-bytes", type=_count, default=2**20, metavar="N")

    chat = _command(commands, "chat", "chat:chat", "talk to a model that uses your Python functions")
    chat.add_argument("run", metavar="RUN", help=f"{_MODEL}; with --endpoint, the model's name there")
    chat.add_argument(
        "--tools", required=True, metavar="FILE.py", help="its public functions are the tools; or `calculator`"
    )
    chat.add_argument(
        "--endpoint", metavar="URL", help="an OpenAI-compatible server; the key comes from OPENAI_API_KEY"
    )
    chat.add_argument("--system", help="the system prompt")
    chat.add_argument("--examples", metavar="FILE", help="traces to show as few-shot examples")
    chat.add_argument("--shots", type=_count, default=2, metavar="K")
    chat.add_argument("--similar", action="store_true", help="choose the examples by similarity to the query")
    chat.add_argument("--max-steps", type=_count, default=10, metavar="N")
    chat.add_argument("--save", type=Path, metavar="FILE.jsonl", help="append the conversation as a trace")
    for command in (serve, chat):
        command.add_argument("--no-tool-reply", metavar="TEXT", help="what is said when no tool fits")
    for command in (export, publish, serve, chat):
        command.add_argument("--trust-remote-code", action="store_true", help="let the base model run its own code")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="tooltune", description="Teach a language model to call tools.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (_add_recipe_commands, _add_data_commands, _add_result_commands, _add_shipping_commands):
        add(commands)
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or arguments.handler != "jobs:run"]:
        commands.choices[arguments.command].error(f"{unknown[0]} is not an argument of this command")
    arguments.words = rest
    return arguments
