"""Adds `model.gguf` and Ollama's `Modelfile` to an export."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from tooltune.config import ModelConfig
from tooltune.files import read_json, write_json, write_text
from tooltune.formats import Format
from tooltune.shipping import gguf, modelfile
from tooltune.shipping.samples import MOST_PINNED, Samples
from tooltune.shipping.weights import base_file
from tooltune.trace import Tool, Turn

# Ollama's default of 4,096 tokens would drop the start of a long conversation without a word.
_LEAST_CONTEXT = 8192


def write_gguf(toolchain: gguf.Toolchain, merged: Path, fmt: Format, base: ModelConfig, folder: Path) -> None:
    """`merged` is a scratch copy of the merged model, which is changed into what the converter should see."""
    write_text(merged / "chat_template.jinja", fmt.portable_template)
    settings = read_json(merged / "tokenizer_config.json")
    settings.pop("chat_template", None)
    # Training's text is the template's alone, so a runtime may add a first token only where the template has it.
    write_json(merged / "tokenizer_config.json", settings | {"add_bos_token": _starts_with_bos(fmt)})
    if vocabulary := base_file(base, "tokenizer.model"):  # The converter reads SentencePiece's own file.
        shutil.copyfile(vocabulary, merged / "tokenizer.model")
    toolchain.convert(merged, folder / gguf.FILE, name=Path(base.name).name)


def write_modelfile(fmt: Format, pinned: Sequence[Tool], context: int, folder: Path) -> None:
    """For the GGUF in this folder."""
    adds_bos = gguf.adds_bos(folder / gguf.FILE)
    write_text(folder / modelfile.FILE, modelfile.modelfile(fmt, pinned, context, adds_bos))


def tools_to_pin(samples: Samples) -> list[Tool]:
    """The user's tools, if they are few enough to be one list."""
    tools = samples.tools()
    return tools if samples.own and len(tools) <= MOST_PINNED else []


def context_for(longest_prompt: int, most: int) -> int:
    """A runtime's context: room for a conversation twice as long as the samples'."""
    return min(most, max(_LEAST_CONTEXT, 2 ** (2 * longest_prompt).bit_length()))


def _starts_with_bos(fmt: Format) -> bool:
    bos = fmt.frame.tokens.get("bos_token")
    return bool(bos and fmt.prompt([Tool("any")], [Turn("user", "Hello")]).startswith(bos))
