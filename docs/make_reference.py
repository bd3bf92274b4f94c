"""Writes reference.md from the command-line parser and the settings' dataclasses."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from tooltune.cli.parser import build
from tooltune.config import Config, ToolformerConfig, flatten

_EXPLAINED_IN = {
    "model": "training.md#settings",
    "data": "data.md",
    "target": "formats.md",
    "lora": "training.md#settings",
    "trainer": "training.md#settings",
    "sharing": "speed.md#prefix-sharing",
    "kl": "retention.md#the-kl-term",
    "eval": "scoring.md",
    "tracker": "training.md#weights--biases",
    "toolformer": "toolformer.md",
}


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _argument(action: argparse.Action) -> str:
    value = "|".join(map(str, action.choices)) if action.choices else str(action.metavar or action.dest.upper())
    name = " ".join(filter(None, [", ".join(action.option_strings), "" if action.nargs == 0 else value]))
    default = "" if action.nargs == 0 or action.default in (None, []) else f"`{action.default}`"
    return _row(f"`{name}`", default, (action.help or "") % vars(action))


def _commands() -> Iterator[str]:
    for name, command in build()[1].choices.items():
        yield from (f"### {name}", "", f"`tooltune {name}`: {command.description}.", "")
        if command.usage:
            yield from (f"`{command.usage}` takes the [settings](#settings).", "")
        yield from (_row("Argument", "Default", "Meaning"), "|---|---|---|")
        yield from (_argument(action) for action in command._actions if action.dest != "help")
        yield ""


def _settings() -> Iterator[str]:
    yield from (_row("Key", "Default", "Explained in"), "|---|---|---|")
    for key, default in flatten(asdict(Config()) | {"toolformer": asdict(ToolformerConfig())}).items():
        link = _EXPLAINED_IN.get(key.partition(".")[0], "training.md")
        shown = default if isinstance(default, str) else json.dumps(default)
        yield _row(f"`{key}`", f"`{shown}`", f"[{link.partition('.')[0]}]({link})")


def page() -> str:
    opening = ["# Reference", "", "`python docs/make_reference.py` writes this page from the code.", ""]
    about = "Write `key=value` after `train`, `eval`, `toolformer` or `study`. `--cfg job` prints their values."
    return "\n".join([*opening, "## Commands", "", *_commands(), "## Settings", "", about, "", *_settings(), ""])


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
