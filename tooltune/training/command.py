"""`tooltune train`: read, train, score each epoch, save."""

import hashlib
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import IO, Any

from tooltune import ranks as launch
from tooltune.config import Config
from tooltune.data_prep.sources import Source, resolve
from tooltune.errors import Stopped, UsageError, first_line
from tooltune.evaluation.engine import Evaluator
from tooltune.evaluation.local import opener
from tooltune.files import write_json, write_jsonl
from tooltune.formats.base import Format
from tooltune.generation import models
from tooltune.generation.adapters import ModelSpec
from tooltune.generation.models import LoadedModel
from tooltune.generation.pretrained import load_config, pinned
from tooltune.generation.tokenizers import load_format
from tooltune.reporting import data_tables, html, tables
from tooltune.reporting.tracker import tracking
from tooltune.runs import Run, refuse_used
from tooltune.scoring import own
from tooltune.scoring.stats import mean_score
from tooltune.training import options, preview, resume
from tooltune.training.batches import Steps
from tooltune.training.data import Prepared, describe_inputs, prepare_data, query_key
from tooltune.training.fit import Job, fit, release_memory
from tooltune.training.memory import token_budget

log = logging.getLogger(__name__)


def train(config: Config, sources: list[Source]) -> Run | None:
    """The finished run, or None after a dry run."""
    ranks = launch.current()
    args, tokenizer, fmt = check_setup(config, ranks)
    context = models.context_length(load_config(config.model))
    traces_per_step = args.per_device_train_batch_size * ranks.size
    with tempfile.TemporaryFile("w+", encoding="utf-8") as rejects:
        data = ranks.once(
            lambda: prepare_data(config, sources, fmt, tokenizer, min(args.max_length or context, context), rejects)
        )
        evaluator = ranks.each(lambda: _evaluator(config, data, ranks))
        data.report["tokens"] = preview.token_figures(data.dataset)
        if config.dry_run:
            return ranks.once(lambda: _dry_run(config, data, args, traces_per_step, tokenizer))
        run = ranks.once(lambda: _open(config, sources, data, traces_per_step, rejects))
    log.info("%s The run folder is %s.", data_tables.data_summary(data.report), run.path)
    with running(config, ranks, run, tokenizer, fmt) as job:
        fit(job, data.dataset, partial(_score_epoch, job, evaluator) if evaluator else None)
        release_memory()
        if evaluator and config.eval.final and config.eval.split != "dev":
            _score_final(job, evaluator)
    if failed := [failure["epoch"] for failure in run.metrics.get("scoring_failures", [])]:
        log.warning("Epochs %s were not scored, so the best was chosen without them.", failed)
    if ranks.main:
        print(f"Adapter: {run.adapter} (epoch {run.metrics['best']['epoch']}). Report: {run.path / 'report.html'}")
        print(f"Next: tooltune eval {run.path} eval.categories=python eval.limit=25")
    return run


def check_setup(config: Config, ranks: launch.Ranks) -> tuple[Any, Any, Format]:
    """All that can be refused before data or weights are read. Gives TRL's arguments, the tokenizer and the format."""
    ranks.once(lambda: resume.check_settings(config) if config.resume else refuse_used(config.output_dir))
    args = ranks.each(lambda: options.sft_config(config))
    options.lora_config(config.lora, config.model)
    if config.eval.endpoint.url:
        raise UsageError("Training scores the model in its own process. Use eval.endpoint with `tooltune eval`.")
    return args, *ranks.each(lambda: load_format(ModelSpec(config.model, config.target)))


@contextmanager
def running(config: Config, ranks: launch.Ranks, run: Run, tokenizer: Any, fmt: Format) -> Iterator[Job]:
    """However the block ends, the run's status, its report and the tracker are brought up to date."""
    status = "failed"
    with tracking(config, run, ranks.main) as tracker:
        try:
            with ranks.catching_signals():
                yield Job(config, ranks, run, tracker, tokenizer, fmt)
            status = "finished"
            tracker.adapter(run.adapter)
        except (Stopped, KeyboardInterrupt):
            status = "stopped"
            raise
        finally:
            run.metrics |= {"status": status, "score": run.metrics.get("best", {}).get("score")}
            if ranks.main:
                run.save()
                html.write([run], run.path / "report.html")


def _evaluator(config: Config, data: Prepared, ranks: launch.Ranks) -> Evaluator | None:
    if not data.dataset:
        raise UsageError("Every record that was kept went to validation. Lower data.validation.")
    if not config.eval.enabled:
        return None
    evaluator = Evaluator(config.eval, ranks, options.device_for(config.trainer).type == "cpu", data.held_out)
    evaluator.benchmarks("dev")
    if seen := sum(query_key(trace) in data.queries for trace in evaluator.own_traces):
        log.warning("%d traces of eval.path open with a query that is trained on, which flatters their score.", seen)
    return evaluator


def _open(config: Config, sources: list[Source], data: Prepared, traces_per_step: int, rejects: IO[str]) -> Run:
    tokens = hashlib.sha256()
    for sequence in (sequence for trace in data.dataset for sequence in trace.sequences):
        tokens.update(sequence.ids.tobytes() + sequence.labelled.tobytes())
    inputs = describe_inputs(sources + (resolve(config.eval.path) if config.eval.path else []))
    run = resume.open_run(
        config,
        model={"name": config.model.name, "revision": pinned(config.model).revision},
        target=config.target.name,
        inputs=[source | {"trained_on": number < len(sources)} for number, source in enumerate(inputs)],
        traces_per_step=traces_per_step,
        token_hash=tokens.hexdigest(),
    )
    write_json(run.path / "data_report.json", data.report)
    if data.held_out:
        write_jsonl(run.path / "validation.jsonl", (trace.to_json() for trace in data.held_out))
    if rejects.tell():
        rejects.seek(0)
        with (run.path / "rejects.jsonl").open("w", encoding="utf-8") as file:
            shutil.copyfileobj(rejects, file)
    return run


def _score_epoch(job: Job, evaluator: Evaluator, load: Callable[[], LoadedModel], epoch: int, step: int) -> float:
    records = []
    for benchmark in evaluator.benchmarks("dev"):
        name = f"{'own-' * (benchmark.name == own.NAME)}epoch-{epoch}"
        records.append(evaluator.score(job.run, name, benchmark, opener(load, job.config.eval), epoch=epoch, step=step))
        job.tracker.evaluation(records[-1])
    if job.ranks.main:
        tables.show_scores(
            [each for each in job.run.evals if "epoch-" in each["name"] and each["epoch"] in (0, epoch - 1, epoch)]
        )
    return mean_score(records[0]["categories"])


def _score_final(job: Job, evaluator: Evaluator) -> None:
    """From disk, so that the score is that of the adapter as saved."""
    best, records = job.run.metrics["best"], []
    for benchmark in evaluator.benchmarks(job.config.eval.split):
        sides = {"base": (None, 0, 0), "best": (job.run.adapter, best["epoch"], best["step"])}
        for side, (adapter, epoch, step) in sides.items() if benchmark.name != own.NAME else ():
            open_model = opener(cache(partial(job.load, adapter)), job.config.eval)
            try:
                records.append(
                    evaluator.score(job.run, f"{benchmark.split}-{side}", benchmark, open_model, epoch=epoch, step=step)
                )
            except UsageError as error:
                raise UsageError(
                    f"The adapter is saved in {job.run.adapter}, but scoring failed: {first_line(error)}"
                ) from error
            job.tracker.evaluation(records[-1])
            release_memory()
    if job.ranks.main:
        tables.show_scores(records)


def _dry_run(config: Config, data: Prepared, args: Any, traces_per_step: int, tokenizer: Any) -> None:
    device, sharing = options.device_for(config.trainer), config.sharing
    budget = sharing.token_budget or token_budget(data.dataset, device, 2**20)
    steps = Steps(data.dataset, traces_per_step, config.seed, budget, share=sharing.enabled, group=sharing.group)
    total = args.max_steps if args.max_steps > 0 else math.ceil(len(steps) * args.num_train_epochs)
    computed = sum(step["work"].computed_tokens for step in steps)
    data_tables.show_audit(data.report)
    tables.console().print(preview.labelled_text(data.dataset[0].sequences[0], tokenizer), soft_wrap=True)
    print(f"\n{total} steps of {traces_per_step} traces on {device.type}; {computed:,} tokens computed in an epoch.")
    options.check_fit(config)
    if args.warmup_steps >= total:
        log.warning(
            "The warm-up of %d steps is not shorter than the run. Lower trainer.warmup_steps.", args.warmup_steps
        )
    print("Nothing was found that would stop this run.")
