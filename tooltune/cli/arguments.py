"""What the argument parsers of all commands share."""

import argparse
from typing import Any


def count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def add_command(commands: Any, name: str, handler: str, summary: str, **options: Any) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **options)
    command.set_defaults(handler=handler)
    return command


MODEL_HELP = "a run folder, an adapter, an export, or ORG/NAME on the Hub"
