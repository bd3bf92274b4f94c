"""What a run starts from: a base model, or with `model.adapter`, what an earlier run made of one."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from tooltune.config import Config
from tooltune.errors import UsageError
from tooltune.inference import adapters
from tooltune.inference.adapters import ModelSpec
from tooltune.store.runs import Run, is_run, run_of
from tooltune.trace import Json
from tooltune.utils.files import digest, file_digest, read_json


def as_the_adapter_has_it(config: Config, chosen: Collection[str]) -> Config:
    """With the base model and the format of `model.adapter`. The keys that the user has `chosen` must agree with it."""
    source = config.model.adapter
    if source is None:
        return config
    # A preset comes with a recipe, and says what to train if there is no adapter.
    spec = adapters.find_as_asked(source, config.model, config.target, set(chosen) - {"model"})
    if spec.adapter:
        _check_lora(source, read_json(spec.adapter / "adapter_config.json"), config.lora, chosen)
    return replace(config, model=replace(spec.model, adapter=source), target=spec.target)


def find_start(config: Config, edition: int) -> ModelSpec:
    """`config` has been through `as_the_adapter_has_it`."""
    model = replace(config.model, adapter=None)
    if config.model.adapter is None:
        target = config.target
        if target.name == "auto" and config.resume and is_run(config.resume):  # `auto` may know more forms by now.
            target = replace(target, name=Run.open(config.resume).record.target or "auto")
        return ModelSpec(model, target, edition=edition)
    return replace(adapters.find(config.model.adapter, model, config.target), model=model, edition=edition)


def _check_lora(source: str, saved: Json, asked: Json, chosen: Collection[str]) -> None:
    if saved.get("peft_type") != "LORA":
        raise UsageError(f"{source} is a {saved.get('peft_type')} adapter, and only LoRA can be trained on.")
    usual = Config().lora
    for key, value in asked.items():
        # A resumed run states every key, so one that has its default was not asked for.
        if {"lora", f"lora.{key}"} & set(chosen) and value not in (usual.get(key), saved.get(key)):
            raise UsageError(
                f"{source} goes on with its own LoRA settings, where {key} is {saved.get(key)}. Leave lora.{key} out, "
                "or make a merged export of it and start from that."
            )


def weights_hash(spec: ModelSpec) -> str:
    """Of the adapter, or of a merged export."""
    folder = spec.adapter or Path(spec.model.name)
    hashes = [file_digest(file) for file in sorted(folder.glob("*.safetensors"))]
    return hashes[0] if len(hashes) == 1 else digest(hashes)


def lineage(source: str, spec: ModelSpec) -> list[Json]:
    """The adapters that led to this run, oldest first. It is published, so only what is public is named."""
    folder = Path(source).expanduser()
    run = run_of(folder)
    inputs = [each for each in run.record.inputs if each.trained_on] if run else []
    parent: Json = {
        "name": None if folder.is_dir() else source,
        "sha256": weights_hash(spec),
        "method": spec.card.get("method", "sft") if spec.card else None,
        "public_data": {each.name: each.license for each in inputs if each.public},
    }
    if run and (teachers := run.data_report.get("teachers")):
        parent["teachers"] = list(teachers)
    return [*spec.card.get("lineage", ()), parent]
