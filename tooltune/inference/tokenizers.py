"""Loads the tokenizer of a model or an adapter, with its format."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from tooltune.errors import UsageError
from tooltune.formats import make_format
from tooltune.formats.base import EDITION, Format, Frame
from tooltune.formats.frames import format_for
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.pretrained import fetch, load_config


def load_format(spec: ModelSpec) -> tuple[PreTrainedTokenizerBase, Format]:
    """The tokenizer and the format. No weights are loaded."""
    if not spec.card:
        load_config(spec.model)
        tokenizer = fetch(AutoTokenizer, spec.model)
        return tokenizer, format_for(tokenizer, spec.target, spec.edition, spec.model.thinking)
    folder = spec.adapter or spec.model.name
    if spec.card["frame"].get("edition", 1) > EDITION:
        raise UsageError(f"{folder} was trained with a newer tooltune's prompts. Upgrade tooltune.")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.model.trust_remote_code)
    fmt = make_format(spec.target.name, spec.target.trigger, Frame.from_json(spec.card["frame"]))
    fmt.chat_template = tokenizer.chat_template
    return tokenizer, fmt
