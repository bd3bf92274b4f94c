"""Writes a PEFT folder or a merged model, reloads it, and checks that it makes the same calls."""

import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from tooltune.config import ModelConfig, TargetConfig
from tooltune.data_prep.synth import sets
from tooltune.errors import RunError, UsageError
from tooltune.files import atomic_folder, read_json, write_json, write_text
from tooltune.generation import adapters, models
from tooltune.generation.adapters import CARD, ModelSpec
from tooltune.generation.local import LocalGenerator
from tooltune.generation.models import LoadedModel
from tooltune.generation.request import Request
from tooltune.runs import Run, refuse_used
from tooltune.shipping.card import model_card
from tooltune.trace import Json, to_messages

log = logging.getLogger(__name__)

SAMPLES = 16
# The share of sample prompts whose calls may differ. Merging rounds the weights; copying does not.
MERGE_TOLERANCE = 0.125
# Where the card's snippet loads from, until `publish` knows the repository.
PLACEHOLDER = "path/to/this/folder"


@dataclass(frozen=True)
class Options:
    merge: bool = False
    tolerance: float | None = None
    base_model: str | None = None
    trust_remote_code: bool = False


def export(source: str, output: Path, options: Options) -> Json:
    """The folder appears only if the check passes. Gives the check's figures."""
    refuse_used(output)
    tolerance = MERGE_TOLERANCE * options.merge if options.tolerance is None else options.tolerance
    if not 0 <= tolerance <= 1:
        raise UsageError("--tolerance is a share. Give 0 to 1.")
    subject = adapters.find(source, ModelConfig(trust_remote_code=options.trust_remote_code), TargetConfig())
    if not subject.adapter or not subject.card:
        raise UsageError(f"{source} is not an adapter that tooltune trained. Name a run folder.")
    loaded = models.load(subject)
    wanted, dtype = _outcomes(loaded), str(loaded.model.dtype).removeprefix("torch.")
    card = subject.card | {"model": _public_base(subject, options)}
    with atomic_folder(output) as folder:
        GenerationConfig(eos_token_id=loaded.stops, pad_token_id=loaded.stops[0]).save_pretrained(folder)
        _write_tokenizer(loaded.tokenizer, folder)
        if options.merge:
            _write_merged(loaded, subject, folder)
        else:
            _write_adapter(subject.adapter, card["model"], folder)
        write_json(folder / CARD, card)
        del loaded
        model = replace(subject.model, name=str(folder), revision=None, bits=None) if options.merge else subject.model
        found = _outcomes(models.load(ModelSpec(model, subject.target, None if options.merge else folder, card)))
        check: Json = {"same": sum(map(tuple.__eq__, wanted, found)), "total": len(wanted), "dtype": dtype}
        if (differing := check["total"] - check["same"]) > tolerance * check["total"]:
            raise RunError(
                f"The export differs from the adapter on {differing} of {check['total']} sample prompts, over the "
                f"tolerance of {tolerance:g}, so nothing was written. Export without --merge, or raise --tolerance."
            )
        write_text(
            folder / "README.md", model_card(card, *_run_facts(subject.adapter), options.merge, PLACEHOLDER, check)
        )
    if not options.merge and read_json(output / "adapter_config.json").get("trainable_token_indices"):
        log.warning("This adapter has trained token rows, which vLLM cannot load. For vLLM, export with --merge.")
    return check


def _outcomes(loaded: LoadedModel) -> list[tuple[Any, ...]]:
    """For each sample: the prompt by the tokenizer's own template, and the calls, or the text if none parse."""
    traces = list(sets.traces("traces", SAMPLES, seed=-1))
    requests = [Request(trace.tools, trace.turns[:1]) for trace in traces]
    replies = dict(LocalGenerator(loaded, max_new_tokens=96).replies(requests))
    outcomes = []
    for index, request in enumerate(requests):
        tools, reply = [tool.to_json() for tool in request.tools], replies[index]
        ids = loaded.tokenizer.apply_chat_template(to_messages(request.turns), tools=tools, add_generation_prompt=True)
        outcomes.append((ids["input_ids"], reply.text if reply.calls is None else reply.calls))
    return outcomes


def _public_base(subject: ModelSpec, options: Options) -> Json:
    base = subject.card["model"]
    if options.base_model:
        return base | {"name": options.base_model}
    if not Path(base["name"]).is_absolute():
        return base
    if not options.merge:
        log.warning(
            "The base model is a local folder, whose path is left out. Name it with --base-model, or use --merge."
        )
    return base | {"name": Path(base["name"]).name}


def _write_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    settings = read_json(folder / "tokenizer_config.json")
    private = [key for key, value in settings.items() if key.endswith(("_file", "_path")) and isinstance(value, str)]
    write_json(folder / "tokenizer_config.json", {key: value for key, value in settings.items() if key not in private})


def _write_adapter(adapter: Path, base: Json, folder: Path) -> None:
    shutil.copyfile(adapter / "adapter_model.safetensors", folder / "adapter_model.safetensors")
    write_json(
        folder / "adapter_config.json",
        read_json(adapter / "adapter_config.json") | {"base_model_name_or_path": base["name"]},
    )


def _write_merged(loaded: LoadedModel, subject: ModelSpec, folder: Path) -> None:
    model = loaded.model
    if subject.model.bits:
        # Into the weights that the adapter was trained against, widened again. Rounding them back would lose it.
        assert subject.adapter is not None
        base = models.load_base(subject.model, loaded.tokenizer, model.device)
        model = models.with_adapter(base.dequantize(), subject.adapter)
    merged = model.merge_and_unload()
    merged.generation_config = GenerationConfig.from_pretrained(folder)
    merged.config.name_or_path = ""
    merged.save_pretrained(folder)


def _run_facts(adapter: Path) -> tuple[Json, Json]:
    folder = adapter.resolve().parent
    if adapter.resolve().name != "adapter" or not (folder / "data_report.json").exists():
        return {}, {}
    return Run.open(folder).metrics, read_json(folder / "data_report.json")
