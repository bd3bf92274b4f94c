"""Loads models, on the device and in the precision that suit the machine."""

import logging
import os
import sys
import warnings
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tooltune.config import ModelConfig
from tooltune.errors import UsageError, first_line, require_extra
from tooltune.formats.base import Format
from tooltune.generation.adapters import ModelSpec
from tooltune.generation.guided import Guide
from tooltune.generation.pretrained import fetch, load_config
from tooltune.generation.tokenizers import load_format


@dataclass
class LoadedModel:
    model: Any
    tokenizer: Any
    fmt: Format

    @cached_property
    def stops(self) -> list[int]:
        ours = [self.tokenizer.convert_tokens_to_ids(self.fmt.frame.end), self.tokenizer.eos_token_id]
        return list(dict.fromkeys(token for token in ours + own_stops(self.model) if token is not None))

    @cached_property
    def guide(self) -> Guide:
        return Guide(self.tokenizer, self.fmt, self.stops)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def own_stops(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20


def pick_device(use_cpu: bool = False) -> torch.device:
    if use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


def pick_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    # On most CPUs, bf16 matrix products are several times slower than fp32.
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bf16 else torch.float32


def import_bitsandbytes_offline() -> None:
    """PEFT imports it if it is installed. On some CPUs, that import asks the Hub for a kernel that is not used here."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels


def load_base(config: ModelConfig, tokenizer: Any, device: torch.device) -> Any:
    import_bitsandbytes_offline()
    dtype = pick_dtype(config, device)
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}}
    if getattr(load_config(config).get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no soft cap.
    if config.bits:
        require_extra("qlora", "bitsandbytes")
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=config.bits == 4,
            load_in_8bit=config.bits == 8,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=dtype if device.type == "cuda" else torch.uint8,  # FSDP shards only floats.
        )
    model = fetch(AutoModelForCausalLM, config, **options)
    for layer in model.modules():
        # On such a CPU, one pass in eval mode would repack 4-bit weights into a form that cannot be trained or merged.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    if len(tokenizer) > (known := model.get_input_embeddings().num_embeddings):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[known:] = layer.weight.data[:known].mean(0)
    return model


def with_adapter(model: Any, folder: Path) -> Any:
    from peft import PeftModel, get_peft_model_state_dict
    from safetensors import SafetensorError, safe_open

    mend = "Load it on the base model that it was trained on."
    try:
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            saved = set(file.keys())
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{folder} has no readable adapter_model.safetensors ({error}). Copy it again.") from error
    try:
        with warnings.catch_warnings(action="ignore"):
            model = PeftModel.from_pretrained(model, str(folder), torch_device="cpu")
    except (ValueError, RuntimeError, IndexError) as error:
        raise UsageError(f"The adapter {folder} does not fit its base model ({first_line(error)}). {mend}") from error
    # PEFT only warns when weights go unused, and the base model would be scored under the adapter's name.
    needed = set(get_peft_model_state_dict(model, save_embedding_layers=False))
    if odd := needed - saved or {key for key in saved - needed if "lora_" in key}:
        raise UsageError(f"{len(odd)} weights of the adapter {folder} match no module, such as {min(odd)}. {mend}")
    return model


def load(subject: ModelSpec, device: torch.device | None = None) -> LoadedModel:
    tokenizer, fmt = load_format(subject)
    model = load_base(subject.model, tokenizer, device or pick_device())
    return LoadedModel((with_adapter(model, subject.adapter) if subject.adapter else model).eval(), tokenizer, fmt)
