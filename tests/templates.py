"""The chat templates of real models that TRL ships, each on the tiny tokenizer with that model's control tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tests import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
# The others are TRL's own variants, which no model has.
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))

_CONTROL = re.compile(
    r"<\|[\w\"]+\|?>|<[\w]+\|>|<｜[^｜<>]+｜>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response|assistant)>"
    r"|<(?:start|end)_of_\w+>"
)


def tokenizer(name):
    return tokenizer_with(source(name))


def tokenizer_with(template):
    made = tiny.tokenizer(template, eos="<|endoftext|>")
    made.add_tokens(sorted(set(_CONTROL.findall(template))), special_tokens=True)
    return made


@cache
def source(name):
    return (FOLDER / f"{name}.jinja").read_text()
