"""Writes a PEFT folder, a merged model or a GGUF, and checks each where it runs."""

import logging
from dataclasses import replace
from pathlib import Path

from tooltune.config import ModelConfig, TargetConfig
from tooltune.errors import RunError, UsageError
from tooltune.exporting import weights
from tooltune.exporting.checks import Checks
from tooltune.exporting.gguf_export import GgufExport
from tooltune.exporting.model_card import model_card
from tooltune.exporting.options import Options
from tooltune.exporting.samples import Samples
from tooltune.files import atomic_folder, read_json, write_json, write_text
from tooltune.formats.template import DATE
from tooltune.generation import adapters, models
from tooltune.generation.adapters import CARD, ModelSpec
from tooltune.generation.local import LocalPolicy
from tooltune.generation.models import LoadedModel
from tooltune.generation.pretrained import model_class
from tooltune.generation.request import Request, Sampling
from tooltune.runs import is_run, refuse_used
from tooltune.trace import Call, Json, to_messages

log = logging.getLogger(__name__)

# The share of sample prompts whose calls may differ. Merging rounds the weights; copying does not.
MERGE_TOLERANCE = 0.125
# Where the card's snippet loads from, until `publish` knows the repository.
PLACEHOLDER = "path/to/this/folder"

# A prompt's tokens by the tokenizer's own template, and the reply's calls, or its text if none parse.
Outcome = tuple[list[int], tuple[Call, ...] | str]


def export(source: str, output: Path, options: Options) -> Checks:
    """The folder appears only if the checks pass."""
    refuse_used(output)
    spec = adapters.find(source, ModelConfig(trust_remote_code=options.trust_remote_code), TargetConfig())
    if not spec.adapter or not spec.card:
        raise UsageError(f"{source} is not an adapter that tooltune trained. Name a run folder.")
    run = _run_of(spec.adapter)
    gguf = GgufExport(options, run) if options.gguf is not None else None
    card = spec.card | {"model": _public_base(spec, options)}
    loaded = models.load(spec)
    wanted = _outcomes(loaded)
    dtype = str(loaded.model.dtype).removeprefix("torch.")
    loader = model_class(loaded.model.config).__name__
    with atomic_folder(output) as folder:
        write_json(folder / CARD, card)
        weights.write_tokenizer(loaded, folder)
        if gguf:
            gguf.observe(loaded)
        if options.merge:
            weights.write_merged(loaded, spec, folder)
        else:
            weights.write_adapter(spec.adapter, card["model"], folder)
        if gguf:
            gguf.write(loaded, spec, folder)
        fmt = loaded.fmt
        del loaded
        checks = Checks(_count_same(wanted, spec, card, folder, options), len(wanted), dtype)
        checks.gguf = gguf.check(fmt, folder) if gguf else None
        write_text(folder / "README.md", model_card(card, run, options.merge, PLACEHOLDER, checks, loader))
    if not options.merge and read_json(output / "adapter_config.json").get("trainable_token_indices"):
        log.warning("This adapter has trained token rows, which vLLM cannot load. For vLLM, export with --merge.")
    return checks


def _count_same(wanted: list[Outcome], spec: ModelSpec, card: Json, folder: Path, options: Options) -> int:
    """Loads the export again. Raises `RunError` if too many outcomes differ."""
    if options.merge:
        written = ModelSpec(replace(spec.model, name=str(folder), revision=None, bits=None), spec.target, None, card)
    else:
        written = ModelSpec(spec.model, spec.target, folder, card)
    same = sum(ours == theirs for ours, theirs in zip(wanted, _outcomes(models.load(written)), strict=True))
    usual = MERGE_TOLERANCE if options.merge else 0
    tolerance = usual if options.tolerance is None else options.tolerance
    if len(wanted) - same > tolerance * len(wanted):
        raise RunError(
            f"The export differs from the adapter on {len(wanted) - same} of {len(wanted)} sample prompts, over the "
            f"tolerance of {tolerance:g}, so nothing was written. Export without --merge, or raise --tolerance."
        )
    return same


def _outcomes(loaded: LoadedModel) -> list[Outcome]:
    short = Sampling(max_new_tokens=96)
    requests = [Request(trace.tools, trace.turns[:1], sampling=short) for trace in Samples.synthetic().traces]
    replies = dict(LocalPolicy(loaded).replies(requests))
    outcomes: list[Outcome] = []
    for index, request in enumerate(requests):
        tools = [tool.as_written() for tool in request.tools]
        # The two loads may fall on either side of midnight.
        prompt = loaded.tokenizer.apply_chat_template(
            to_messages(request.turns), tools=tools, add_generation_prompt=True, strftime_now=DATE.strftime
        )
        reply = replies[index]
        outcomes.append((prompt["input_ids"], reply.text if reply.calls is None else reply.calls))
    return outcomes


def _public_base(spec: ModelSpec, options: Options) -> Json:
    base = spec.card["model"]
    if options.base_model and options.base_model != base["name"]:
        return base | {"name": options.base_model, "revision": None}  # A revision belongs to one repository.
    if not Path(base["name"]).is_absolute():
        return base
    if not options.merge:
        log.warning(
            "The base model is a local folder, whose path is left out. Name it with --base-model, or use --merge."
        )
    return base | {"name": Path(base["name"]).name}


def _run_of(adapter: Path) -> Path | None:
    """The run folder whose adapter this is."""
    folder = adapter.resolve()
    return folder.parent if folder.name == "adapter" and is_run(folder.parent) else None
