"""The arguments of `generate`, `relabel` and `sample`."""

import argparse
import json
from pathlib import Path

from tooltune.cli.arguments import MODEL_HELP, TOOLS_HELP, Commands, add_command, count

_FORCE_HELP = "replace an output that this command did not write, or that has changed since"


def add_teaching_commands(commands: Commands) -> None:
    _add_generate(commands)
    _add_relabel(commands)
    _add_sample(commands)


def _option(text: str) -> tuple[str, object]:
    """The value is JSON, or else text."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text} is not KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _add_generate(commands: Commands) -> None:
    summary = "write checked traces and held-out tasks for your tools"
    epilog = "Only tools marked read-only are run. Repeat the command to go on after a stop."
    command = add_command(commands, "generate", "generate:generate", summary, epilog=epilog)
    add = command.add_argument
    add("tools", metavar="TOOLS", help=f"{TOOLS_HELP}; or a JSON file of schemas")
    add("-o", "--output", type=Path, required=True, metavar="OUT.jsonl", help="tasks go to OUT.tasks.jsonl")
    add("-n", type=count, default=300, help="traces to write (default: 300)")
    add("--tasks", type=count, metavar="N", help="held-out tasks to write (default: a tenth of -n)")
    add("--seeds", metavar="FILE", help="a few real traces, whose system prompt, conventions and values are followed")
    add("--system", type=Path, metavar="FILE", help="the system prompt, with its rules (default: the seeds')")
    add("--language", metavar="CODE", help="the users' language, such as ja (default: the seeds')")
    add("--topics", type=Path, metavar="FILE", help="subjects for the users, one to a line")
    add("--run-tools", action="store_true", help="run every tool, also those that change things")
    add("--isolated", action="store_true", help="conversations share no state, so they need not take turns")
    add("--reset", metavar="COMMAND", help="a shell command to run before each conversation")
    add("--tool-timeout", type=count, default=30, metavar="SECONDS", help="for one call (default: 30)")
    add("--seed", type=int, default=0)
    add("--force", action="store_true", help=_FORCE_HELP)
    _add_teacher(command)


def _add_relabel(commands: Commands) -> None:
    summary = "have a teacher check each logged step, and keep, mend or drop it"
    epilog = "No tool is run. Repeat the command to go on after a stop."
    command = add_command(commands, "relabel", "generate:relabel", summary, epilog=epilog)
    add = command.add_argument
    add("logs", metavar="LOGS", help="traces in any format that tooltune reads")
    add("-o", "--output", type=Path, required=True, metavar="OUT.jsonl", help="changes go to OUT.rejects.jsonl")
    add("--tools", metavar="TOOLS", help="the tool list, for logs that have none")
    add("--force", action="store_true", help=_FORCE_HELP)
    _add_teacher(command)


def _add_teacher(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("the teacher").add_argument
    add("--teacher", required=True, metavar="MODEL", help="ORG/NAME on the Hub, a folder, or its name at --endpoint")
    add("--judge", choices=["auto", "yes", "no"], default="auto", help="whether it judges; auto tests it first")
    add("--max-tokens", type=count, metavar="N", help="the most that the teacher may read and write in all")
    add("--thinking-tokens", type=count, default=0, metavar="N", help="more room in each reply, to reason in")
    add = command.add_argument_group("a teacher at an endpoint").add_argument
    add("--endpoint", metavar="URL", help="an OpenAI-compatible one, such as http://localhost:8080/v1")
    add("--api-key-env", default="OPENAI_API_KEY", metavar="NAME", help="the variable that holds its key")
    add("--concurrency", type=count, default=8, metavar="N", help="requests under way at once (default: 8)")
    add("--requests-per-minute", type=count, metavar="N")
    further = "a further field of each request, such as reasoning_effort=low; null leaves one out"
    add("--teacher-option", type=_option, action="append", default=[], metavar="KEY=VALUE", help=further)
    add = command.add_argument_group("a local teacher").add_argument
    add("--batch-size", type=count, default=48, metavar="N", help="replies written at once (default: 48)")
    add("--dtype", default="auto", help="as model.dtype (default: auto)")
    add("--trust-remote-code", action="store_true", help="let the model run its own code")


def _add_sample(commands: Commands) -> None:
    summary = "try each task several times, and write the successes and preference pairs"
    epilog = "Repeat the command to go on after a stop, or with more attempts."
    add = add_command(commands, "sample", "sample:sample", summary, epilog=epilog).add_argument
    add("run", metavar="RUN", help=MODEL_HELP)
    add("tasks", metavar="TASKS", help="traces in any format that tooltune reads")
    add("-o", "--output", type=Path, required=True, metavar="OUT.jsonl", help="the distinct successes, as traces")
    add("--pairs", type=Path, metavar="FILE", help="write a pair for each failure, for method=dpo")
    add("--tools", metavar="TOOLS", help=f"real tools, of which those marked read-only are run: {TOOLS_HELP}")
    add("--run-tools", action="store_true", help="run every tool, also those that change things")
    add("--isolated", action="store_true", help="attempts share no state, so they need not take turns")
    add("--reset", metavar="COMMAND", help="a shell command to run before each attempt")
    add("--force", action="store_true", help=_FORCE_HELP)
    add("--tool-timeout", type=count, default=30, metavar="SECONDS", help="for one call (default: 30)")
    add("--attempts", type=count, default=4, metavar="K", help="at each task (default: 4)")
    add("--temperature", type=float, default=1.0, help="(default: 1)")
    add("--seed", type=int, default=0)
    add("--max-new-tokens", type=count, default=512, metavar="N", help="in one reply (default: 512)")
    add("--batch-size", type=count, default=32, metavar="N", help="attempts under way at once (default: 32)")
    add("--dtype", default="auto", help="as model.dtype (default: auto)")
    add("--bfcl-dir", metavar="DIR", help="BFCL's data, for a machine with no package index")
    add("--trust-remote-code", action="store_true", help="let the base model run its own code")
