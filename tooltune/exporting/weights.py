"""Writes the files of an export that a loader reads: the tokenizer, and the adapter or the merged model."""

import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import cached_file

from tooltune.config import ModelConfig
from tooltune.inference import models
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.models import LoadedModel
from tooltune.inference.pretrained import load_config
from tooltune.trace import Json
from tooltune.utils.files import read_json, write_json

_ADAPTER = "adapter_model.safetensors"
_IN_THE_WHOLE_MODEL = ("model.layers.", "model.language_model.layers.")


def write_tokenizer(loaded: LoadedModel, folder: Path) -> None:
    """With the stop tokens, and without the paths that it was loaded from."""
    GenerationConfig(eos_token_id=loaded.stops, pad_token_id=loaded.stops[0]).save_pretrained(folder)
    loaded.tokenizer.save_pretrained(folder)
    settings = read_json(folder / "tokenizer_config.json")
    private = [key for key, value in settings.items() if key.endswith(("_file", "_path")) and isinstance(value, str)]
    write_json(folder / "tokenizer_config.json", {key: value for key, value in settings.items() if key not in private})


def write_adapter(loaded: LoadedModel, spec: ModelSpec, base: Json, folder: Path) -> None:
    """`base` is the base model's public name and revision."""
    assert spec.adapter is not None
    settings = read_json(spec.adapter / "adapter_config.json")
    shutil.copyfile(spec.adapter / _ADAPTER, folder / _ADAPTER)
    if _is_text_half(loaded.model.get_base_model(), spec.model):
        # vLLM builds the whole model, and AutoModelForCausalLM only this half. Each silently skips keys under the
        # other's names, and would give the base model's replies, so every tensor is saved under both.
        tensors = load_file(folder / _ADAPTER)
        twins = {key.replace(*_IN_THE_WHOLE_MODEL, 1): tensor.clone() for key, tensor in tensors.items()}
        save_file(tensors | twins, folder / _ADAPTER, metadata={"format": "pt"})
        if isinstance(modules := settings["target_modules"], list):
            settings["target_modules"] = sorted(
                {*modules, *(name.replace(*_IN_THE_WHOLE_MODEL, 1) for name in modules)}
            )
    write_json(
        folder / "adapter_config.json",
        settings | {"base_model_name_or_path": base["name"], "revision": base["revision"]},
    )


def _is_text_half(model: PreTrainedModel, base: ModelConfig) -> bool:
    """Whether transformers has loaded only the language model of a checkpoint that also sees, as with Qwen3.5."""
    whole = load_config(base)
    return whole.get_text_config() is not whole and model.config.get_text_config() is model.config


def write_merged(loaded: LoadedModel, spec: ModelSpec, folder: Path) -> None:
    """Into a folder that has the tokenizer. The loaded model is used up."""
    model = loaded.model
    if spec.model.bits and spec.adapter:
        # Into the weights that the adapter was trained against, widened again. Rounding them back would lose it.
        base = models.load_base(spec.model, loaded.tokenizer, model.device)
        model = models.with_adapter(base.dequantize(), spec.adapter)
    merged = model.merge_and_unload() if spec.adapter else model
    merged.generation_config = GenerationConfig.from_pretrained(folder)
    merged.config.name_or_path = ""
    merged.save_pretrained(folder)
    _restore_config(merged, spec.model, folder)


def _restore_config(merged: PreTrainedModel, base: ModelConfig, folder: Path) -> None:
    """transformers saves a config in its newest spelling, which other programs misread. The base model's is kept."""
    file = base_file(base, "config.json")
    original = read_json(file) if file else {}
    if not file or type(merged).__name__ not in (original.get("architectures") or ()):
        return  # Only a part of that model was loaded, such as the text half.
    settings = {key: value for key, value in original.items() if key not in ("_name_or_path", "quantization_config")}
    text_settings = dict(settings.get("text_config") or settings)
    for key in ("vocab_size", "tie_word_embeddings"):  # A token that was added changes these.
        if key in text_settings:
            text_settings[key] = getattr(merged.config.get_text_config(), key, text_settings[key])
    settings |= {"text_config": text_settings} if settings.get("text_config") else text_settings
    if settings == original:
        shutil.copyfile(file, folder / "config.json")
    else:
        write_json(folder / "config.json", settings)


def base_file(base: ModelConfig, name: str) -> Path | None:
    """A file of the base model, if it has one of that name."""
    try:
        found = cached_file(str(Path(base.name).expanduser()), name, revision=base.revision)
    except OSError:
        return None
    return Path(found) if found else None
