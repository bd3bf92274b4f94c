"""`tooltune train`: read, train, score each epoch, save."""

import hashlib
import logging
import math
import shlex
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import IO

from trl import SFTConfig

from tooltune import ranks as launch
from tooltune.config import AUTO, Config
from tooltune.data_prep.sources import Source, resolve
from tooltune.errors import UsageError
from tooltune.evaluation import seen
from tooltune.evaluation.engine import Evaluator
from tooltune.evaluation.suite import VALIDATION, Suite
from tooltune.formats.frames import has_own_form
from tooltune.inference.cuda import shards_weights
from tooltune.inference.models import context_length, dtype_name, pick_dtype
from tooltune.inference.pretrained import load_config
from tooltune.legacy.defaults import with_former_defaults
from tooltune.reporting import data_tables, outcome, retention
from tooltune.store.records import InputRecord, RunRecord, Schedule
from tooltune.store.runs import Claim, Run
from tooltune.trace import Trace
from tooltune.training import calibration, estimate, finalists, kept_rows, replay, resume, schedule
from tooltune.training.data import decisions, preview
from tooltune.training.data.batching import Extras, Updates
from tooltune.training.data.datum import Example, datums_of
from tooltune.training.data.encode import (
    Encoding,
    Prepared,
    TooLong,
    describe_inputs,
    encode_sources,
    encode_traces,
)
from tooltune.training.dry_run import show_dry_run
from tooltune.training.fit import fit
from tooltune.training.job import Job, Setup, check_setup, release_memory, running
from tooltune.training.retention import RetentionGuard, warn_if_set_to_forget
from tooltune.training.scoring import RunScorer
from tooltune.training.start import as_the_adapter_has_it
from tooltune.utils.files import atomic_file, write_json, write_jsonl

log = logging.getLogger(__name__)


def train(config: Config, sources: list[Source], chosen: Collection[str] = ()) -> Run | None:
    """The finished run, or None after a dry run. `chosen` are the keys that the user set."""
    ranks = launch.current()
    config = ranks.each(lambda: with_former_defaults(config, config.resume, chosen))
    config = schedule.settled(config, rate_is_chosen="trainer.learning_rate" in chosen)
    config = ranks.each(lambda: as_the_adapter_has_it(config, chosen))
    # Rejects wait in a scratch file, so that data which cannot be trained on leaves no run folder.
    with Claim() as claim, tempfile.TemporaryFile("w+", encoding="utf-8") as rejects:
        setup = check_setup(config, ranks, claim)
        sources = ranks.once(lambda: resume.sources_as_begun(config, sources))
        data = ranks.once(lambda: _prepare(config, sources, setup, rejects))
        traces_per_step, length = _size(config, setup.args, data, ranks)
        suite = ranks.each(lambda: _suite(config, setup, [] if length.held_out_until == 0 else data.held_out))
        evaluator = ranks.each(lambda: Evaluator(config.eval, ranks) if suite else None)
        updates = estimate.likely_updates(data.dataset, traces_per_step, config.seed, setup.sharing, setup.device)
        outlook = ranks.once(lambda: estimate.describe(config, setup, updates, length, suite, ranks.size))
        if config.dry_run:
            return ranks.once(lambda: _dry_run(config, setup, data, updates, length, outlook))

        facts = ranks.once(lambda: _facts(config, sources, setup, data, traces_per_step))
        facts.schedule = length
        run = ranks.once(lambda: resume.open_run(config, facts, claim))
        log.info("%s\n%s\nThe run folder is %s.", data_tables.data_summary(data.report), outlook, run.path)
        with running("train", config, setup, ranks, run) as job:
            ranks.once(lambda: kept_rows.keep(config, run.path))
            ranks.once(lambda: _write_data_files(run, data, rejects))
            scorer = None
            if suite and evaluator:
                scorer = RunScorer(job, suite, evaluator, config.eval, _keeps_last(config, suite, length))
            _run_phases(job, config, data, length, scorer)
    if ranks.main:
        _show_outcome(run)
    return run


def _size(config: Config, args: SFTConfig, data: Prepared, ranks: launch.Ranks) -> tuple[int, Schedule]:
    """The traces in an update and the run's length, which it also sets in `args`. A resumed run keeps its own."""
    batch = ranks.once(lambda: resume.stored_traces_per_update(config))
    batch = batch or schedule.traces_per_update(config, args.per_device_train_batch_size * ranks.size, data.dataset)
    args.per_device_train_batch_size = math.ceil(batch / ranks.size)
    traces_per_step = args.per_device_train_batch_size * ranks.size
    length = ranks.once(lambda: resume.stored_schedule(config))
    length = length or schedule.choose(config, args, len(data.dataset), len(data.held_out), traces_per_step)
    args.num_train_epochs = length.epochs
    return traces_per_step, length


def _run_phases(job: Job, config: Config, data: Prepared, length: Schedule, scorer: RunScorer | None) -> None:
    ranks = job.ranks
    encoding = _encoding(job.setup)
    per_update = replay.rounds_per_update(job.setup.args.per_device_train_batch_size * ranks.size)
    guard = RetentionGuard(job, config, data.samples)
    replayed = guard.before_training(len(data.dataset), replay.rounds_wanted(length.updates * per_update), encoding)

    joining = data.held_out if length.held_out_until is not None else []
    late = (
        ranks.once(lambda: list(filter(None, encode_traces(joining, encoding, "validation traces")))) if joining else []
    )
    extras = Extras(len(late), length.held_out_until or 0, len(replayed.rounds), per_update)
    own = [*data.dataset, *replayed.traces, *late]
    weight = _decision_weight(config, has_kl_replay=bool(replayed.rounds))
    opening = ranks.once(lambda: replay.call_opening(job, encoding)) if replayed.rounds or weight != 1 else []
    calls = decisions.share_of_calls(own, opening) if opening else 0.0
    if weight != 1 and 0 < calls < 1:
        own = decisions.weighted(own, opening, weight)
    general = ranks.once(lambda: replay.general_decisions(job, opening, encoding)) if replayed.rounds else None
    calibrates = replayed.rounds and config.kl.calibrate and calls >= calibration.LEAST_SHARE_OF_CALLS
    probes = ranks.once(lambda: replay.calibration_probes(job, data.samples, opening, encoding)) if calibrates else {}
    rounds = replay.left_to_calibration(replayed.rounds) if probes else replayed.rounds
    fit(job, [*own, *rounds], scorer, extras=extras, general=general, probes=probes)
    release_memory()
    guard.after_training()  # It may choose another epoch, so it comes before the adapter's other scores.

    if scorer and config.method == "sft":
        scorer.score_fit(data.drawn)
        release_memory()
    if scorer and config.eval.final and config.eval.split != "dev":
        scorer.score_final(config.eval.split)


def _decision_weight(config: Config, has_kl_replay: bool) -> float:
    """`auto` is for a model that can already write calls."""
    if config.method != "sft":
        return 1
    if config.data.decision_weight == AUTO:
        return decisions.AUTO_WEIGHT if has_kl_replay else 1
    return float(config.data.decision_weight)


def _keeps_last(config: Config, suite: Suite, length: Schedule) -> bool:
    """BFCL may prefer the epoch that has learnt least of the job, so it cannot cut short a run that sized itself."""
    if length.held_out_until:
        return True
    return config.trainer["num_train_epochs"] == AUTO and not (suite.own_traces or suite.own_tasks)


def _encoding(setup: Setup) -> Encoding:
    context = context_length(load_config(setup.model))
    max_length = min(setup.args.max_length or context, context)
    return Encoding(
        setup.fmt, setup.tokenizer, max_length, setup.method == "dpo", resume.reading_rules(setup.start.edition)
    )


def _prepare(config: Config, sources: list[Source], setup: Setup, rejects: IO[str]) -> Prepared:
    encoding = _encoding(setup)
    options = replace(config.data, validation=schedule.validation_share(config))
    data = encode_sources(sources, options, encoding, config.seed, config.eval.bfcl_dir, rejects)
    if setup.args.max_length is None:  # A limit that the user set is meant to drop what passes it.
        _refuse_large_loss(data.too_long, encoding.max_length)
    if data.lost_calls and not config.resume:
        raise UsageError(f"What is left of the data would teach the model not to call tools. {data.lost_calls}")
    if not data.dataset:
        raise UsageError("Every record that was kept went to validation. Lower data.validation.")
    data.report["tokens"] = preview.token_figures(data.dataset)
    return data


def _refuse_large_loss(too_long: TooLong, context: int) -> None:
    if lost := too_long.large_loss():
        raise UsageError(
            f"{lost} would be left out, being longer than the model's context of {context:,} tokens. Shorten the "
            "tool results, or choose a model with a longer context. "
            f"To train on the rest, pass trainer.max_length={context}."
        )


def _suite(config: Config, setup: Setup, held_out: list[Trace]) -> Suite | None:
    if not config.eval.enabled:
        return None
    if config.eval.tools and shards_weights():
        raise UsageError(
            "Under FSDP every rank plays every task, so each tool would run several times. "
            "Leave eval.tools out here, and pass it to `tooltune eval` afterwards."
        )
    suite = Suite(config.eval, setup.device.type == "cpu", config.data.tools, held_out)
    suite.benchmarks("dev")  # A wrong category is refused now, and not after the first epoch.
    return suite


def _facts(config: Config, sources: list[Source], setup: Setup, data: Prepared, traces_per_step: int) -> RunRecord:
    """What a resumed run must find unchanged."""
    scored = resume.sources_as_begun(config, resolve(config.eval.path, whole=True) if config.eval.path else [])
    if config.eval.tasks and config.eval.tasks != VALIDATION:
        scored += resolve(config.eval.tasks, whole=True)
    inputs = [InputRecord(**source, trained_on=True) for source in describe_inputs(sources)]
    inputs += [InputRecord(**source, trained_on=False) for source in describe_inputs(scored)]
    return RunRecord(
        model=setup.starting_model,
        target=setup.target.name,
        method=setup.method,
        dtype=dtype_name(pick_dtype(setup.model, setup.device)),
        template_edition=setup.start.edition,
        inputs=tuple(inputs),
        traces_per_step=traces_per_step,
        token_hash=_token_hash(data.dataset),
    )


def _token_hash(dataset: Sequence[Example]) -> str:
    tokens = hashlib.sha256()
    for datum in datums_of(dataset):
        # Runs store this hash, so its bytes are fixed: a pair's rejected reply follows the chosen one, as unlabelled.
        rejected = datum.rejected.labels if datum.rejected else datum.ids[:0]
        tokens.update(datum.ids.tobytes() + rejected.tobytes() + datum.labelled.tobytes() + bytes(len(rejected)))
    return tokens.hexdigest()


def _write_data_files(run: Run, data: Prepared, rejects: IO[str]) -> None:
    write_json(run.path / "data_report.json", data.report)
    if not (run.path / seen.FILE).exists():  # A resumed run may have added its validation split.
        seen.save_requests(run.path, data.queries)
    write_jsonl(run.path / "samples.jsonl", (trace.to_json() for trace in data.samples))
    if data.held_out:
        write_jsonl(run.path / "validation.jsonl", (trace.to_json() for trace in data.held_out))
    if rejects.tell():
        rejects.seek(0)
        with atomic_file(run.path / "rejects.jsonl") as file:
            shutil.copyfileobj(rejects, file)


def _show_outcome(run: Run) -> None:
    if failed := [failure.epoch for failure in run.record.scoring_failures]:
        log.warning("Epochs %s were not scored, so the best was chosen without them.", failed)
    assert run.record.best is not None
    print(f"Adapter: {run.adapter} (epoch {run.record.best.epoch}). Report: {run.path / 'report.html'}")
    for line in outcome.describe(run.record):
        print(line)
    print(f"Next: tooltune export {shlex.quote(str(run.path))} -o my-model --gguf q8_0")
    if run.record.retention and (passed_over := run.record.retention.passed_over):
        print(f"Epoch {passed_over.epoch}, which was passed over, is in {finalists.folder_of(run, passed_over)}.")
    if found := retention.describe(run.record):
        print(found)


def _dry_run(config: Config, setup: Setup, data: Prepared, updates: Updates, length: Schedule, outlook: str) -> None:
    data_tables.show_audit(data.report)
    if config.data.replay not in (0, AUTO):
        wanted = replay.examples_wanted(len(data.dataset), config.data.replay)
        print(f"data.replay adds up to {wanted} examples once the model is loaded, and updates for them.")
    if has_own_form(setup.tokenizer):
        warn_if_set_to_forget(config, data.samples)
    show_dry_run(setup, updates, length, outlook)
