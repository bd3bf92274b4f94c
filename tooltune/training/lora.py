"""Loads the base model and puts LoRA on it."""

import logging
from typing import Any

from transformers import set_seed

from tooltune.config import Config
from tooltune.formats.base import Format
from tooltune.generation import models
from tooltune.generation.pretrained import pinned
from tooltune.training import options

log = logging.getLogger(__name__)


def _token_rows(model: Any, tokenizer: Any, fmt: Format) -> dict[str, list[int]] | None:
    """LoRA cannot teach a token whose rows were never trained: an added trigger, or a base model's end of turn."""
    frame = fmt.frame
    tokens = [fmt.trigger] if fmt.trigger in frame.control else []
    if tokenizer.convert_tokens_to_ids(frame.end) not in [tokenizer.eos_token_id, *models.own_stops(model)]:
        tokens += [token for token in frame.control if token == frame.end or token in frame.template]
    if not tokens:
        return None
    log.warning(
        "The rows of %s are trained too. vLLM cannot load such an adapter; use `export --merge`.", ", ".join(tokens)
    )
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [inputs] if inputs.weight is outputs.weight else [inputs, outputs]
    ids = sorted(set(tokenizer.convert_tokens_to_ids(tokens)))
    return {name: ids for name, module in model.named_modules() if any(module is layer for layer in layers)}


def lora_model(config: Config, tokenizer: Any, fmt: Format) -> Any:
    model = models.load_base(config.model, tokenizer, options.device_for(config.trainer))
    lora = options.lora_config(config.lora, pinned(config.model))
    lora.trainable_token_indices = lora.trainable_token_indices or _token_rows(model, tokenizer, fmt)
    set_seed(config.seed)
    model = options.with_lora(model, lora, config)
    lora.base_model_name_or_path = pinned(config.model).name
    return model
