"""Reads a model's files from a folder or the Hub, and turns each failure into one message."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import file_exists, try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tooltune.config import ModelConfig
from tooltune.errors import UsageError, first_line


def fetch(loader: Any, config: ModelConfig, **options: Any) -> Any:
    name = str(Path(config.name).expanduser())
    if config.name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"The model folder {config.name} does not exist. Correct model.name.")
    try:
        return loader.from_pretrained(
            name, revision=config.revision, trust_remote_code=config.trust_remote_code, **options
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Hub, network and file errors share no type.
        # A kernel that cannot be downloaded speaks of trust_remote_code too, and that would be no mend.
        if isinstance(error, ValueError) and "contains custom code" in str(error):
            raise UsageError(
                f"{name} runs code of its own. If you trust it, pass model.trust_remote_code=true."
            ) from error
        mend = "Check model.name; a gated model needs `hf auth login`."
        if options.get("use_kernels"):
            mend = "model.hub_kernels=true needs the Hub. Check the connection, or leave it out."
        raise UsageError(f"The model {name} cannot be loaded ({first_line(error)}). {mend}") from error


def load_config(config: ModelConfig) -> PreTrainedConfig:
    try:
        found = fetch(AutoConfig, config)
    except UsageError:
        _refuse_adapter(config.name)
        raise
    causal = found.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or hasattr(found, "auto_map") or _is_wrapper(found)
    if not causal or any(name.endswith("MaskedLM") for name in found.architectures or ()):
        raise UsageError(f"{config.name} is not a causal language model. Correct model.name.")
    return found


def _refuse_adapter(name: str) -> None:
    folder = Path(name).expanduser()
    if folder.is_dir():
        is_adapter = any((place / "adapter_config.json").exists() for place in (folder, folder / "adapter"))
    else:
        try:
            is_adapter = file_exists(name, "adapter_config.json")
        except Exception:  # No network, or no repository's name. The caller has a message for that.
            return
    if is_adapter:
        raise UsageError(f"{name} is an adapter, and model.name takes a base model. Pass model.adapter={name}.")


def model_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    return AutoModelForImageTextToText if _is_wrapper(config) else AutoModelForCausalLM


def _is_wrapper(config: PreTrainedConfig) -> bool:
    """Whether it is a language model that transformers offers only together with its vision tower, as `mistral3`."""
    if config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or hasattr(config, "auto_map"):
        return False
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not config.is_encoder_decoder


def pinned(model: ModelConfig) -> ModelConfig:
    """With the exact revision or the absolute path, so that the adapter finds the same base model later."""
    if (folder := Path(model.name).expanduser()).is_dir():
        return replace(model, name=str(folder.resolve()))
    cached = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    return replace(model, revision=Path(cached).parent.name) if isinstance(cached, str) else model
