"""Writes a PEFT folder, a merged model or a GGUF, and checks each where it runs."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tooltune.config import ModelConfig, TargetConfig
from tooltune.errors import RunError, UsageError
from tooltune.exporting import vllm, weights
from tooltune.exporting.acceptance import Acceptance
from tooltune.exporting.checks import ExportChecks
from tooltune.exporting.comparison import Agreement, ReferenceStep, compare_reloaded, references
from tooltune.exporting.gguf_export import GgufExport
from tooltune.exporting.model_card import Loading, model_card
from tooltune.exporting.options import Options
from tooltune.exporting.samples import Samples
from tooltune.formats.amendments import with_fixed_date
from tooltune.formats.grammar import Constraint
from tooltune.inference import adapters, models
from tooltune.inference.adapters import CARD, ModelSpec
from tooltune.inference.local import LocalSource
from tooltune.inference.models import LoadedModel
from tooltune.inference.pretrained import model_class
from tooltune.reporting.acceptance import ADAPTER, STARTING_MODEL
from tooltune.store.runs import refuse_used, run_of
from tooltune.trace import Json
from tooltune.utils.files import atomic_folder, read_json, write_json, write_text

log = logging.getLogger(__name__)

# Where the card's snippet loads from, until `publish` knows the repository.
PLACEHOLDER = "path/to/this/folder"
_BATCH_SIZE = 16


def export(source: str, output: Path, options: Options) -> ExportChecks:
    """The folder appears only if the checks pass. `source` is a run, an adapter or a whole model."""
    refuse_used(output)
    spec = adapters.find(source, ModelConfig(trust_remote_code=options.trust_remote_code), TargetConfig("auto"))
    if spec.adapter and not spec.card:
        raise UsageError(f"{source} is not an adapter that tooltune trained. Name a run folder, or a base model.")
    options = options if spec.adapter else replace(options, merge=True)
    run = run_of(spec.adapter) if spec.adapter else None
    samples = Samples.find(run.path if run else None, options.traces)
    acceptance = Acceptance(run, samples, options)
    if not samples.own and acceptance.traces:  # A run of the first release kept no samples.
        samples = Samples(acceptance.traces, own=True)
    gguf = GgufExport(options, samples, spec.model) if options.gguf is not None else None
    with _stopping_on_sigterm(), atomic_folder(output) as folder:
        if start := acceptance.starting_model(spec):
            with LocalSource(start, _BATCH_SIZE).open() as policy:
                acceptance.play(STARTING_MODEL, policy)
            del policy
        loaded = models.load(spec)
        fmt = loaded.fmt
        loaded.tokenizer.chat_template = with_fixed_date(fmt.chat_template)
        dtype = models.dtype_name(loaded.model.dtype)
        loading = Loading(PLACEHOLDER, model_class(loaded.model.config).__name__, dtype, vllm.tool_call_parser(fmt))
        card = _write_card(source, spec, loaded, options, folder)
        wanted = _observe(loaded, samples, acceptance, ADAPTER if spec.adapter else STARTING_MODEL)
        weights.write_tokenizer(loaded, folder)
        if options.merge:
            weights.write_merged(loaded, spec, folder)
        else:
            weights.write_adapter(loaded, spec, card["model"], folder)
        if gguf:
            gguf.write(loaded, spec, folder, acceptance.traces)
        del loaded
        # A copied adapter beside a GGUF would only play the same tasks with the same numbers again.
        reloaded = _reload(spec, card, folder, options, wanted, acceptance if options.merge or not gguf else None)
        checks = ExportChecks(reloaded, options.merge, is_tuned=not card.get("untuned"))
        checks.gguf = gguf.check(fmt, folder, wanted, acceptance) if gguf else None
        checks.acceptance = acceptance.report(output)
        _settle(checks, acceptance, options.tolerance)
        write_text(folder / "README.md", model_card(card, run, loading, checks))
    if not options.merge and read_json(output / "adapter_config.json").get("trainable_token_indices"):
        log.warning("This adapter has trained token rows, which vLLM cannot load. For vLLM, export with --merge.")
    return checks


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """SIGTERM then acts as Ctrl-C does: the blocks on the way out end the runtimes and remove scratch files."""
    is_free = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if is_free:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if is_free:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _observe(loaded: LoadedModel, samples: Samples, acceptance: Acceptance, player: str) -> list[ReferenceStep]:
    """Notes what the model does, before merging uses it up."""
    with LocalSource(loaded, _BATCH_SIZE).open() as policy:
        steps = samples.steps(loaded.fmt)
        wanted = references(loaded, policy, steps)
        if not samples.own and loaded.fmt.has_grammar and not any(each.reply.calls for each in wanted):
            # A model for a few tools may rightly leave others alone. Made to call them, it still shows its weights.
            forced = Constraint(must_call=True, parallel=False)
            wanted += references(loaded, policy, [replace(step, constraint=forced) for step in steps if step.tools])
        acceptance.play(player, policy)
    return wanted


def _reload(
    spec: ModelSpec,
    card: Json,
    folder: Path,
    options: Options,
    wanted: list[ReferenceStep],
    acceptance: Acceptance | None,
) -> Agreement:
    if options.merge:
        target = TargetConfig(**card["target"])
        written = ModelSpec(replace(spec.model, name=str(folder), revision=None, bits=None), target, None, card)
    else:
        written = ModelSpec(spec.model, spec.target, folder, card)
    source = LocalSource(written, _BATCH_SIZE)
    with source.open() as policy:
        agreement = compare_reloaded(source.loaded(), policy, wanted)
        if acceptance:
            acceptance.play("export in transformers", policy)
    return agreement


def _settle(checks: ExportChecks, acceptance: Acceptance, tolerance: float | None) -> None:
    """Raises `RunError` if the export is not to be written. The run's report gets the verdicts either way."""
    fault = checks.fault(tolerance) or acceptance.fault()
    if checks.acceptance:
        acceptance.record(checks.acceptance, fault and f"Not written. {fault}")
    if fault:
        log.info("%s", "\n".join(checks.lines()))
        raise RunError(f"Nothing was written. {fault}")


def _write_card(source: str, spec: ModelSpec, loaded: LoadedModel, options: Options, folder: Path) -> Json:
    """Writes tooltune.json, with no local path in it."""
    card = spec.card
    if not card:
        base = replace(spec.model, name=str(Path(source).expanduser().resolve()))
        if not Path(base.name).is_dir():  # The Hub's cache names a model's folder after its revision.
            base = replace(base, name=source, revision=Path(spec.model.name).name)
        target = replace(spec.target, name=loaded.fmt.name)
        adapters.write_card(folder, base, target, loaded.fmt, stops=loaded.stops, untuned=True)
        card = read_json(folder / CARD)
    card = card | {"model": _public_base(card["model"], options)}
    write_json(folder / CARD, card)
    return card


def _public_base(base: Json, options: Options) -> Json:
    if options.base_model and options.base_model != base["name"]:
        return base | {"name": options.base_model, "revision": None}  # A revision belongs to one repository.
    if not Path(base["name"]).is_absolute():
        return base
    if not options.merge:
        log.warning(
            "The base model is a local folder, whose path is left out. Name it with --base-model, or use --merge."
        )
    return base | {"name": Path(base["name"]).name}
