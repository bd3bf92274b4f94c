"""Every command's arguments and help."""

import argparse
from pathlib import Path
from typing import NoReturn

from tooltune.cli.arguments import MODEL_HELP, TOOLS_HELP, Commands, add_command, count
from tooltune.cli.data_arguments import add_data_commands
from tooltune.cli.export import add_export_commands
from tooltune.cli.teaching_arguments import add_teaching_commands

_KEYS = """main keys:
  model.name=ID_OR_FOLDER   or a preset: model=granite-4.0-350m, qwen3-1.7b, llama-3.2-1b, gemma-3-1b, ...
  model.adapter=RUN         go on from a run, an export or a Hub adapter
  method=sft|dpo            learn from traces, or from preference pairs
  data.path=PATH            a file, folder, glob or Hub dataset, or a [list,of,them]; data.limit=N
  data.replay=auto|SHARE    mix in examples that keep what the starting model could do
  data.validation=auto|SHARE  trainer.num_train_epochs=auto|N
  target=json|hybrid|hermes|native|auto
  lora.*  trainer.*         any option of PEFT's LoraConfig or TRL's SFTConfig or DPOConfig
  eval.categories=[...]  eval.limit=N  eval.split=dev|test|all  eval.guided=off|json|schema
  eval.tasks=FILE  eval.tools=TOOLS  eval.attempts=K  eval.retention=false
  eval.path=FILE  eval.shots=K  eval.endpoint.url=URL  eval=none
  tracker=wandb  seed=N  output_dir=DIR  resume=RUN  dry_run=true
"""
_TOOLFORMER_KEYS = "  toolformer.text=FILE  toolformer.tools=[calculator,calendar,search,FILE.py:FUNCTION]\n"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def _add_job_command(commands: Commands, name: str, first_word: str, summary: str, keys: str = _KEYS) -> None:
    command = add_command(
        commands,
        name,
        "jobs:run",
        summary,
        usage=f"tooltune {name} [{first_word}] [key=value ...] [-m]",
        epilog=keys,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    command.add_argument("--cfg", choices=["job", "hydra", "all"], help="print the composed config and exit")


def _add_recipe_commands(commands: Commands) -> None:
    _add_job_command(commands, "train", "RECIPE", "read traces, train a LoRA adapter, score each epoch, save")
    _add_job_command(commands, "eval", "RUN_OR_ADAPTER", "score a base model, an adapter or an endpoint")
    _add_job_command(
        commands, "toolformer", "RECIPE", "annotate plain text with calls, train on it, score", _KEYS + _TOOLFORMER_KEYS
    )

    command = add_command(
        commands,
        "study",
        "jobs:run",
        "train and score several arms on the same items, and test claims about them",
        usage="tooltune study RECIPE [key=value ...]",
        epilog="It takes the keys of `train`. Repeat the command with the same output_dir to go on after a stop.",
    )
    command.add_argument("--cfg", choices=["job"], help="print the composed config and exit")
    command.set_defaults(multirun=False)
    command = add_command(commands, "recipes", "recipes:show", "list the recipes, or print one")
    command.add_argument("name", nargs="?")


def _add_result_commands(commands: Commands) -> None:
    score = add_command(commands, "score", "results:score", "verdicts for saved outputs, with no model")
    score.add_argument("predictions", type=Path, metavar="PREDICTIONS.jsonl")
    score.add_argument("-o", "--output", type=Path, metavar="VERDICTS.jsonl")
    score.add_argument("--target", choices=["json", "hybrid", "hermes"], help="parse each row's text in this format")
    score.add_argument("--trigger", default="Action:")
    score.add_argument("--traces", metavar="FILE", help="your traces or tasks, if the outputs are not for BFCL")
    score.add_argument("--tools", metavar="TOOLS", help="their tools, for schemas and read-only marks; none is run")
    score.add_argument("--bfcl-dir", metavar="DIR", help="a BFCL data folder, V4 or V2")

    report = add_command(commands, "report", "results:report", "compare runs on one HTML page")
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders, or the folder of a sweep")
    report.add_argument("-o", "--output", type=Path, default=Path("report.html"), metavar="FILE.html")


def _add_serving_commands(commands: Commands) -> None:
    serve = add_command(commands, "serve", "serve:serve", "an OpenAI-compatible server")
    serve.add_argument("run", metavar="RUN", help=MODEL_HELP)
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--api-key", help="require this key (default: the variable TOOLTUNE_API_KEY, if set)")
    serve.add_argument("--max-queue", type=count, default=32, metavar="N", help="requests in hand before 429")
    serve.add_argument("--max-request-bytes", type=count, default=2**20, metavar="N")

    chat = add_command(commands, "chat", "chat:chat", "talk to a model that uses your tools")
    chat.add_argument("run", metavar="RUN", help=f"{MODEL_HELP}; with --endpoint, the model's name there")
    chat.add_argument("--tools", required=True, metavar="TOOLS", help=f"{TOOLS_HELP}; or `calculator`")
    chat.add_argument("--tool-timeout", type=count, metavar="SECONDS", help="for one call (default: no limit)")
    chat.add_argument(
        "--endpoint", metavar="URL", help="an OpenAI-compatible server; the key comes from OPENAI_API_KEY"
    )
    chat.add_argument("--system", help="the system prompt")
    chat.add_argument("--examples", metavar="FILE", help="traces to show as few-shot examples")
    chat.add_argument("--shots", type=count, default=2, metavar="K")
    chat.add_argument("--similar", action="store_true", help="choose the examples by similarity to the query")
    chat.add_argument("--max-steps", type=count, default=10, metavar="N")
    chat.add_argument("--save", type=Path, metavar="FILE.jsonl", help="append the conversation as a trace")
    for command in (serve, chat):
        command.add_argument("--no-tool-reply", metavar="TEXT", help="what is said when no tool fits")
        command.add_argument("--trust-remote-code", action="store_true", help="let the base model run its own code")


def build() -> tuple[argparse.ArgumentParser, Commands]:
    """The parser of the command line, and its commands."""
    parser = _Parser(prog="tooltune", description="Teach a language model to call tools.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_recipe_commands(commands)
    add_data_commands(commands)
    add_teaching_commands(commands)
    _add_result_commands(commands)
    add_export_commands(commands)
    _add_serving_commands(commands)
    return parser, commands


def parse(argv: list[str]) -> argparse.Namespace:
    """The `key=value` settings of a job are left in `words`, for Hydra."""
    parser, commands = build()
    arguments, rest = parser.parse_known_args(argv)
    takes_settings = arguments.handler == "jobs:run"
    if unknown := [word for word in rest if word.startswith("-") or not takes_settings]:
        commands.choices[arguments.command].error(f"{unknown[0]} is not an argument of this command")
    arguments.words = rest
    return arguments
