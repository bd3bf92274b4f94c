"""`tooltune eval`: scores a base model, an adapter or an endpoint."""

import dataclasses
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

from tooltune import ranks as launch
from tooltune.config import Config
from tooltune.errors import UsageError
from tooltune.evaluation.engine import Evaluator, Opener
from tooltune.files import digest, file_digest
from tooltune.generation import adapters
from tooltune.generation.adapters import ModelSpec
from tooltune.reporting import html, tables
from tooltune.reporting.tracker import tracking
from tooltune.runs import Run
from tooltune.scoring.stats import mean_score
from tooltune.trace import Json


def evaluate(config: Config, source: str | None, chosen: Collection[str] = ()) -> Run:
    """`chosen` are the keys that the user set, which must agree with an adapter's own."""
    if not config.eval.enabled:
        raise UsageError("eval=none leaves nothing to do. Take it out.")
    if config.resume or config.dry_run:
        raise UsageError(
            "resume and dry_run belong to train. To go on with an evaluation, repeat it with its output_dir."
        )
    ranks = launch.current()
    subject = ranks.each(lambda: _subject(config, source, chosen))
    opener, on_cpu = ranks.each(lambda: _opener(config, subject))
    evaluator = ranks.each(lambda: Evaluator(config.eval, ranks, on_cpu))
    benchmarks = ranks.each(lambda: evaluator.benchmarks(config.eval.split))
    identity = _identity(config, subject)
    run = ranks.once(lambda: _run_folder(replace(config, model=subject.model, target=subject.target), source, identity))
    wording = [
        config.eval.guided,
        config.eval.shots,
        config.eval.shots_by,
        config.eval.max_new_tokens,
        evaluator.examples,
    ]
    place = (
        {"epoch": subject.card.get("epoch"), "step": subject.card.get("step")} if source else {"epoch": 0, "step": 0}
    )
    records = []
    with tracking(config, run, ranks.main) as tracker:
        for benchmark in benchmarks:
            # The name covers all that shapes a prediction, so the same command goes on and another never mixes in.
            name = f"{benchmark.split}-{digest([identity, wording, benchmark.items])[:8]}"
            records.append(evaluator.score(run, name, benchmark, opener, **place))
            tracker.evaluation(records[-1])
    if "subject" in run.metrics:  # A training run keeps its own status.
        run.metrics["status"] = "finished"
    if ranks.main:
        run.save()
        html.write([run], run.path / "report.html")
        tables.show_scores(records)
        print(f"Predictions and report: {run.path}")
    return Run(run.path, run.metrics | {"score": mean_score(records[0]["categories"]), "scored": records})


def _subject(config: Config, source: str | None, chosen: Collection[str]) -> ModelSpec:
    if source is None:
        return ModelSpec(config.model, config.target)
    if config.eval.endpoint.url:
        raise UsageError(f"Both {source} and an endpoint were given. Score one of them.")
    subject = adapters.find(source, config.model, config.target)
    for key in ("name", "trigger"):
        saved, asked, setting = (
            getattr(subject.target, key),
            getattr(config.target, key),
            f"target.{key}".removesuffix(".name"),
        )
        if saved != asked and {setting, f"target.{key}"} & set(chosen):
            raise UsageError(f"{source} was trained with {setting}={saved}, not {asked}. Pass {setting}={saved}.")
    moved = {"model", "model.name"} & set(chosen) and subject.adapter
    model = replace(subject.model, name=config.model.name, revision=config.model.revision) if moved else subject.model
    return replace(subject, model=replace(model, bits=config.model.bits) if "model.bits" in chosen else model)


def _opener(config: Config, subject: ModelSpec) -> tuple[Opener, bool]:
    endpoint = config.eval.endpoint
    if endpoint.url:
        if config.eval.guided != "off":
            raise UsageError("Guided decoding needs a local model. Pass eval.guided=off for an endpoint.")
        from tooltune.generation.endpoint import EndpointPolicy

        generator = EndpointPolicy(endpoint, config.target, endpoint.model or config.model.name)
        return lambda: nullcontext(generator), False
    from tooltune.evaluation.local import opener
    from tooltune.generation import models
    from tooltune.generation.tokenizers import load_format

    if not subject.card:
        load_format(subject)  # A wrong name is reported before any folder is made.
    return opener(cache(lambda: models.load(subject)), config.eval), models.pick_device().type == "cpu"


def _identity(config: Config, subject: ModelSpec) -> Json:
    endpoint, folder = config.eval.endpoint, subject.adapter or Path(subject.model.name)
    identity = {"model": dataclasses.asdict(subject.model), "target": dataclasses.asdict(subject.target)}
    if endpoint.url:
        return identity | {"endpoint": {"url": endpoint.url, "model": endpoint.model, "tools": endpoint.native_tools}}
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("*config.json")])
    return identity | {"weights": {file.name: file_digest(file) for file in files}}


def _run_folder(config: Config, source: str | None, identity: Json) -> Run:
    """A run's own folder, unless output_dir names another. An earlier evaluation of the same model is continued."""
    if source and not config.output_dir and (Path(source) / "metrics.json").exists():
        return Run.open(source)
    if config.output_dir and (Path(config.output_dir) / "metrics.json").exists():
        run = Run.open(config.output_dir)
        if run.metrics.get("subject") == identity or (source and run.path.resolve() == Path(source).resolve()):
            return run
        raise UsageError(f"{config.output_dir} holds the results of another model. Choose another output_dir.")
    return Run.create(config, subject=identity)
