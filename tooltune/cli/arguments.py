"""What the argument parsers of all commands share."""

import argparse
from typing import Any, TypeAlias

# argparse gives the list of subcommands no public type.
Commands: TypeAlias = "argparse._SubParsersAction[Any]"

MODEL_HELP = "a run folder, an adapter, an export, or ORG/NAME on the Hub"
TOOLS_HELP = "FILE.py, FILE.json with mcpServers, or an MCP server's URL"


def count(text: str) -> int:
    """The type of an argument that is a whole number above 0."""
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def add_command(commands: Commands, name: str, handler: str, summary: str, **options: Any) -> argparse.ArgumentParser:
    """`handler` is MODULE:FUNCTION inside `tooltune.cli`, which is imported only if the command runs."""
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **options)
    command.set_defaults(handler=handler)
    return command
