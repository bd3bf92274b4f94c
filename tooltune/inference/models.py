"""Loads models, on the device and in the precision that suit the machine."""

import logging
import os
import warnings
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from huggingface_hub import constants as hub_settings
from transformers import (
    BitsAndBytesConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.quantization_config import QuantizationConfigMixin

from tooltune.config import ModelConfig
from tooltune.errors import UsageError, first_line, require_extra
from tooltune.formats.base import Format
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.cpu import has_bf16_instructions
from tooltune.inference.guided import Guide
from tooltune.inference.pretrained import fetch, load_config, model_class
from tooltune.inference.tokenizers import load_format

log = logging.getLogger(__name__)

# Releases in these formats, such as gpt-oss and Ministral 3, are widened before an adapter is put on them.
_WITHOUT_BACKWARD = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


@dataclass
class LoadedModel:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    fmt: Format

    @cached_property
    def stops(self) -> list[int]:
        ours = [*self.tokenizer.convert_tokens_to_ids(list(self.fmt.ends)), self.tokenizer.eos_token_id]
        return list(dict.fromkeys(token for token in ours + own_stops(self.model) if token is not None))

    @cached_property
    def guide(self) -> Guide:
        return Guide(self.tokenizer, self.fmt, self.stops)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def own_stops(model: PreTrainedModel) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def context_length(config: PreTrainedConfig) -> int:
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


def dtype_name(dtype: torch.dtype) -> str:
    """As `model.dtype` spells it."""
    return str(dtype).removeprefix("torch.")


def import_bitsandbytes_offline() -> None:
    """PEFT imports it if it is installed. On some CPUs, that import asks the Hub for a kernel that is not used here."""
    if find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)
    was_offline = hub_settings.HF_HUB_OFFLINE
    hub_settings.HF_HUB_OFFLINE = True
    # It would tell users who are online that the Hub is in offline mode.
    kernels_log = logging.getLogger("kernels")
    level = kernels_log.level
    kernels_log.setLevel(logging.ERROR)
    try:
        import_module("bitsandbytes")
    finally:
        hub_settings.HF_HUB_OFFLINE = was_offline
        kernels_log.setLevel(level)


def load_base(
    config: ModelConfig,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
    to_shard: bool = False,
    for_adapter: bool = True,
) -> PreTrainedModel:
    """`to_shard` leaves the weights on the CPU, for FSDP to move to `device` a part at a time."""
    import_bitsandbytes_offline()
    found = load_config(config)
    dtype = pick_dtype(config, device)
    if device.type == "cpu" and dtype == torch.bfloat16 and not has_bf16_instructions():
        log.warning("This CPU has no bf16 instructions, so bfloat16 is about six times slower. Pass model.dtype=auto.")
    options: dict[str, object] = {"dtype": dtype, "device_map": {"": device}}
    # Left to itself, transformers downloads kernels on a GPU and runs them, and fails to load if it cannot.
    options["use_kernels"] = config.hub_kernels
    if to_shard and not config.bits:  # bitsandbytes quantises on the device.
        # Hub kernels are chosen for the device that a model is loaded on.
        options |= {"device_map": {"": "cpu"}, "use_kernels": False}
    if getattr(found.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no soft cap.
    if quantisation := _quantisation(config, found, device, for_adapter):
        options["quantization_config"] = quantisation
    model = fetch(model_class(found), config, **options)
    for layer in model.modules():
        # On such a CPU, one pass in eval mode would repack 4-bit weights into a form that cannot be trained or merged.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    if len(tokenizer) > (known := model.get_input_embeddings().num_embeddings):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[known:] = layer.weight.data[:known].mean(0)
    return model


def _quantisation(
    config: ModelConfig, found: PreTrainedConfig, device: torch.device, for_adapter: bool
) -> QuantizationConfigMixin | None:
    released_as = (getattr(found, "quantization_config", None) or {}).get("quant_method")
    if released_as in _WITHOUT_BACKWARD:
        if config.bits:
            raise UsageError(f"{config.name} is already quantised, as {released_as}. Leave model.bits out.")
        runs_as_released = config.hub_kernels and not for_adapter  # Its kernels are the Hub's.
        return None if runs_as_released else _WITHOUT_BACKWARD[released_as](dequantize=True)
    if not config.bits:
        return None
    require_extra("qlora", "bitsandbytes")
    dtype = pick_dtype(config, device)
    return BitsAndBytesConfig(
        load_in_4bit=config.bits == 4,
        load_in_8bit=config.bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype if device.type == "cuda" else torch.uint8,  # FSDP shards only floats.
    )


def with_adapter(model: PreTrainedModel, folder: Path, trainable: bool = False) -> PreTrainedModel:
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
            model = PeftModel.from_pretrained(model, str(folder), is_trainable=trainable, torch_device="cpu")
    except (ValueError, RuntimeError, IndexError) as error:
        raise UsageError(f"The adapter {folder} does not fit its base model ({first_line(error)}). {mend}") from error
    # PEFT only warns when weights go unused, and the base model would be scored under the adapter's name.
    needed = set(get_peft_model_state_dict(model, save_embedding_layers=False))
    saved -= {key.replace(".model.layers.", ".model.language_model.layers.", 1) for key in needed} - needed  # For vLLM.
    if odd := needed - saved or {key for key in saved - needed if "lora_" in key}:
        raise UsageError(f"{len(odd)} weights of the adapter {folder} match no module, such as {min(odd)}. {mend}")
    return model


def load(spec: ModelSpec, device: torch.device | None = None, to_shard: bool = False) -> LoadedModel:
    tokenizer, fmt = load_format(spec)
    model = load_base(spec.model, tokenizer, device or pick_device(), to_shard, for_adapter=spec.adapter is not None)
    if spec.adapter:
        model = with_adapter(model, spec.adapter)
    return LoadedModel(model.eval(), tokenizer, fmt)
