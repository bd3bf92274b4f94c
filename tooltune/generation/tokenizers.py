"""Loads the tokenizer of a model or an adapter, with its format."""

from typing import Any

from transformers import AutoTokenizer

from tooltune.formats import make_format
from tooltune.formats.base import Format, Frame
from tooltune.formats.frames import format_for
from tooltune.generation.adapters import ModelSpec
from tooltune.generation.pretrained import fetch, load_config


def load_format(subject: ModelSpec) -> tuple[Any, Format]:
    """The tokenizer and the format. No weights are loaded."""
    if not subject.card:
        load_config(subject.model)
        tokenizer = fetch(AutoTokenizer, subject.model)
        return tokenizer, format_for(tokenizer, subject.target)
    tokenizer = AutoTokenizer.from_pretrained(
        subject.adapter or subject.model.name, trust_remote_code=subject.model.trust_remote_code
    )
    fmt = make_format(subject.target.name, subject.target.trigger, Frame(**subject.card["frame"]))
    # The saved template, so that an adapter keeps its prompt when tooltune's own changes.
    fmt.chat_template = tokenizer.chat_template
    return tokenizer, fmt
