"""Loads the base model and puts LoRA on it."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from tooltune import ranks
from tooltune.config import ModelConfig
from tooltune.errors import UsageError, first_line
from tooltune.formats.base import Format
from tooltune.inference import models
from tooltune.inference.cuda import shards_weights
from tooltune.inference.pretrained import load_config, model_class, pinned
from tooltune.training.args import lora_config
from tooltune.training.job import Setup
from tooltune.training.prefix_tree import memory
from tooltune.utils.files import read_json

log = logging.getLogger(__name__)


def lora_model(setup: Setup, checkpoint: Path | None) -> PeftModel:
    """`checkpoint` is the one that the run goes on from. The trainer loads its weights."""
    if setup.device.type == "cuda" and ranks.current().size == 1 and (count := torch.cuda.device_count()) > 1:
        log.info("Training on the first of %d GPUs. To use them all, start with `accelerate launch`.", count)
    model = models.load_base(setup.model, setup.tokenizer, setup.device, to_shard=shards_weights())
    base = pinned(setup.model)
    if setup.start.adapter:
        model = models.with_adapter(model, setup.start.adapter, trainable=True)
        model.active_peft_config.base_model_name_or_path = base.name
        return model
    lora = lora_config(setup.lora, base)
    lora.trainable_token_indices = lora.trainable_token_indices or _token_rows(model, setup.tokenizer, setup.fmt)
    if checkpoint:  # It fits only the modules that its run began with.
        lora.exclude_modules = read_json(checkpoint / "adapter_config.json").get("exclude_modules")
    elif not lora.exclude_modules:
        lora.exclude_modules = _all_but_the_language_model(model) or _mamba_outputs(model)
    set_seed(setup.args.seed)
    model = _with_lora(model, lora, setup.model)
    lora.base_model_name_or_path = base.name
    return model


def check_fit(setup: Setup) -> None:
    """Builds the model without weights, to see that LoRA finds its modules and that the weights fit in memory."""
    models.import_bitsandbytes_offline()
    config = load_config(setup.model)
    lora = replace(lora_config(setup.lora, setup.model), init_lora_weights=True)
    with torch.device("meta"):
        model = model_class(config).from_config(config, trust_remote_code=setup.model.trust_remote_code)
        lora.exclude_modules = lora.exclude_modules or _mamba_outputs(model)
        _with_lora(model, lora, setup.model)
    bits = setup.model.bits
    bytes_each = bits / 8 if bits else models.pick_dtype(setup.model, setup.device).itemsize
    shards = ranks.current().size if shards_weights() and not bits else 1
    needed = model.num_parameters() * bytes_each / shards / 2**30
    free = memory.free_bytes(setup.device) / 2**30
    if needed > free:
        raise UsageError(
            f"The weights need {needed:.1f} GiB, and {free:.1f} GiB are free. "
            "Pass model.bits=4, shard them with FSDP2, or choose a smaller model."
        )


def _with_lora(model: PreTrainedModel, lora: LoraConfig, config: ModelConfig) -> PeftModel:
    try:
        return get_peft_model(model, lora)
    except ValueError as error:
        raise UsageError(
            f"LoRA cannot be put on {config.name}: {first_line(error)} Check lora.target_modules."
        ) from error


def _all_but_the_language_model(model: PreTrainedModel) -> str | None:
    """A pattern for PEFT, or None for a model of text alone. Text never reaches a vision or audio tower."""
    if model.config.get_text_config() is model.config:
        return None
    decoder = model.get_decoder()
    name = next(name for name, module in model.named_modules() if module is decoder)
    return rf"(?!{re.escape(name)}\.).*" if name else None


def _mamba_outputs(model: PreTrainedModel) -> list[str] | None:
    """On a GPU, Mamba's fused kernel reads `out_proj.weight` itself. LoRA there would never learn, as in Granite-H."""
    mixers = [
        name
        for name, module in model.named_modules()
        if "Mamba" in type(module).__name__ and hasattr(module, "out_proj")
    ]
    return [f"{name}.out_proj" for name in mixers] or None


def _token_rows(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, fmt: Format) -> dict[str, list[int]] | None:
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
    inputs = model.get_input_embeddings()
    outputs = model.get_output_embeddings()
    layers = [inputs] if inputs.weight is outputs.weight else [inputs, outputs]
    ids = sorted(set(tokenizer.convert_tokens_to_ids(tokens)))
    return {name: ids for name, module in model.named_modules() if any(module is layer for layer in layers)}
