"""An adapter folder: plain PEFT, the tokenizer, and the format in tooltune.json."""

import dataclasses
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from tooltune.config import ModelConfig, TargetConfig
from tooltune.errors import UsageError, first_line
from tooltune.formats.base import EDITION, Format, Frame
from tooltune.store.records import FORMAT_VERSION
from tooltune.store.runs import Run, is_run, read_versioned
from tooltune.trace import Json
from tooltune.utils.files import dumps, read_json, write_json

CARD = "tooltune.json"
_HUB_FILES = ["*.json", "*.jinja", "*.safetensors", "*.txt", "*.model"]


@dataclass(frozen=True)
class ModelSpec:
    """A model to load: a base model, an adapter on it, or a merged export.

    `edition` is that of the prompt templates. It applies only without a card, since a card names its own.
    """

    model: ModelConfig
    target: TargetConfig
    adapter: Path | None = None
    card: Json = field(default_factory=dict)
    edition: int = EDITION

    @property
    def prompt_edition(self) -> int:
        """The edition in which this model is prompted."""
        return Frame.from_json(self.card["frame"]).edition if self.card else self.edition


def edition_in(folder: str | None) -> int:
    """Work that goes on in a run folder keeps that run's prompt templates. New work gets the newest."""
    if not folder or not is_run(folder):
        return EDITION
    edition = Run.open(folder).record.template_edition
    if edition > EDITION:
        raise UsageError(f"{folder} was begun with a newer tooltune's prompts. Upgrade tooltune.")
    return edition


def write_card(folder: Path, model: ModelConfig, target: TargetConfig, fmt: Format, **facts: object) -> None:
    """Saves what is needed to prompt the adapter as it was trained."""
    base = {"name": model.name, "revision": model.revision, "bits": model.bits}
    if model.thinking is not None:
        base["thinking"] = model.thinking
    described = {"model": base, "target": dataclasses.asdict(target), "frame": dataclasses.asdict(fmt.frame)}
    write_json(folder / CARD, {"format_version": FORMAT_VERSION, **described, **facts})


def public_name(name: str) -> str:
    """A model's name for a model card, where a local path does not belong."""
    return Path(name).resolve().name if Path(name).exists() else name


def _folder(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        if is_run(path) and not (path / "adapter").is_dir():
            raise UsageError(
                f"{name} has no adapter. If it is an unfinished training run, pass resume={name} to train."
            )
        return path / "adapter" if (path / "adapter").is_dir() else path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.parent.is_dir():
        raise UsageError(f"{name} is not a folder. Name a run, an adapter, an export, or ORG/NAME on the Hub.")
    import huggingface_hub as hub

    try:
        return Path(hub.snapshot_download(name, allow_patterns=_HUB_FILES))
    except Exception as error:  # The client raises a different type for each kind of network failure.
        raise UsageError(
            f"{name} is not a folder, and the Hub did not give it ({first_line(error)}). "
            "Check the name; a private model needs `hf auth login`."
        ) from error


def find(name: str, model: ModelConfig, target: TargetConfig, any_kind: bool = False) -> ModelSpec:
    """The model in a run, an adapter, an export or a Hub repository.

    `model` and `target` apply where the folder does not say otherwise. `any_kind` admits a Toolformer adapter.
    """
    folder = _folder(name)
    card = read_versioned(folder / CARD) if (folder / CARD).exists() else {}
    if "toolformer" in card and not any_kind:
        raise UsageError(f"{name} is a Toolformer adapter, which continues text and does not chat. Load it with peft.")
    target = TargetConfig(**card["target"]) if card else target
    if (folder / "adapter_config.json").exists():
        base = card.get("model") or {"name": read_json(folder / "adapter_config.json")["base_model_name_or_path"]}
        return ModelSpec(replace(model, **base), target, folder, card)
    if (folder / "config.json").exists():
        return ModelSpec(replace(model, name=str(folder), revision=None), target, None, card)
    raise UsageError(f"{name} holds neither an adapter nor a model. Name a run, an adapter or an export.")


def find_as_asked(source: str | None, model: ModelConfig, target: TargetConfig, keys: Collection[str]) -> ModelSpec:
    """An adapter brings its own format and base model. The user may move or quantise the base, and no more.

    `keys` are the settings that the user chose.
    """
    chosen = set(keys)
    model = replace(model, adapter=None)
    if source is None:
        return ModelSpec(model, target)
    spec = find(source, model, target)
    if chosen & {"target", "target.name"} and target.name not in (spec.target.name, "auto"):
        raise _other_target(source, "target", spec.target.name, target.name)
    if "target.trigger" in chosen and spec.target.trigger != target.trigger:
        raise _other_target(source, "target.trigger", spec.target.trigger, target.trigger)
    if "target.tool_text" in chosen and spec.target.tool_text != target.tool_text:
        raise _other_target(source, "target.tool_text", spec.target.tool_text, target.tool_text)
    if (
        spec.card
        and spec.target.name == "native"
        and model.thinking not in (None, saved := spec.card["model"].get("thinking"))
    ):
        raise _other_target(source, "model.thinking", dumps(saved), dumps(model.thinking))
    base = spec.model
    if spec.adapter and chosen & {"model", "model.name"}:
        base = replace(base, name=model.name, revision=model.revision)
    if "model.bits" in chosen:
        base = replace(base, bits=model.bits)
    return replace(spec, model=base)


def _other_target(source: str, key: str, saved: str, asked: str) -> UsageError:
    return UsageError(f"{source} was trained with {key}={saved}, not {asked}. Pass {key}={saved}.")
