"""Loads the tokenizer of a model or an adapter, with its format."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from tooltune.errors import UsageError
from tooltune.formats.base import EDITION, Format, Frame
from tooltune.formats.frames import chosen_target, frame_for
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.pretrained import fetch, load_config
from tooltune.legacy.formats import format_in_edition


def load_format(spec: ModelSpec) -> tuple[PreTrainedTokenizerBase, Format]:
    """The tokenizer and the format. No weights are loaded."""
    if not spec.card:
        load_config(spec.model)
        tokenizer = fetch(AutoTokenizer, spec.model)
        target = chosen_target(tokenizer, spec.target)
        frame = frame_for(tokenizer, target, spec.edition, spec.model.thinking)
        return tokenizer, format_in_edition(target.name, target.trigger, frame)
    folder = spec.adapter or spec.model.name
    if spec.card["frame"].get("edition", 1) > EDITION:
        raise UsageError(f"{folder} was trained with a newer tooltune's prompts. Upgrade tooltune.")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.model.trust_remote_code)
    fmt = format_in_edition(spec.target.name, spec.target.trigger, Frame.from_json(spec.card["frame"]))
    fmt.chat_template = tokenizer.chat_template
    return tokenizer, fmt
