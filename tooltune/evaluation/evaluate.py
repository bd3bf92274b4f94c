"""`tooltune eval`: scores a base model, an adapter or an endpoint."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tooltune import ranks as launch
from tooltune.config import AUTO, Config, EndpointConfig, EvalConfig
from tooltune.errors import RunError, UsageError
from tooltune.evaluation.engine import BASE_MODEL, Evaluator, Snapshot
from tooltune.evaluation.naming import evaluation_name, identify
from tooltune.evaluation.suite import Suite
from tooltune.formats.base import EDITION
from tooltune.inference import adapters
from tooltune.inference.adapters import ModelSpec, edition_in
from tooltune.inference.request import Policy, PolicySource
from tooltune.legacy.defaults import with_former_defaults
from tooltune.reporting import html, tables
from tooltune.reporting.tracker import tracking
from tooltune.store.records import EvalRecord, RunRecord, ScoredModel
from tooltune.store.runs import Run, is_run
from tooltune.trace import Json


@dataclass(frozen=True)
class Evaluation:
    """`records` are what this command scored, the user's own traces first. The run may hold others too."""

    run: Run
    records: list[EvalRecord]


@dataclass(frozen=True)
class _UnchangedAdapter:
    """A run that is still training may replace its adapter between our naming the evaluation and loading it."""

    source: PolicySource
    spec: ModelSpec
    subject: ScoredModel
    collective = False

    @contextmanager
    def open(self) -> Iterator[Policy]:
        with self.source.open() as policy:
            if identify(self.spec, EndpointConfig()) != self.subject:
                raise RunError(f"{self.spec.adapter} was replaced while this command ran. Repeat it.")
            yield policy


def evaluate(config: Config, source: str | None, chosen: Collection[str] = ()) -> Evaluation:
    """`chosen` are the keys that the user set, which must agree with an adapter's own."""
    source = source or config.model.adapter
    _refuse_settings(config, source)
    if config.eval.endpoint.url and config.target.name == AUTO and not {"target", "target.name"} & set(chosen):
        config = replace(config, target=replace(config.target, name="json"))  # Its model's template cannot be seen.
    ranks = launch.current()
    if source is None:
        config = ranks.once(lambda: with_former_defaults(config, config.output_dir, chosen))
    spec = ranks.each(lambda: adapters.find_as_asked(source, config.model, config.target, chosen))
    spec = replace(spec, edition=ranks.once(lambda: edition_in(config.output_dir)))
    subject = identify(spec, config.eval.endpoint)
    policy, on_cpu = ranks.each(lambda: _policy_source(spec, config.eval))
    if spec.adapter:
        policy = _UnchangedAdapter(policy, spec, subject)
    benchmarks = ranks.each(lambda: Suite(config.eval, on_cpu, config.data.tools).benchmarks(config.eval.split))
    evaluator = ranks.each(lambda: Evaluator(config.eval, ranks, source))
    snapshot = _snapshot(source, spec, subject)
    settings = asdict(replace(config, model=spec.model, target=spec.target))
    run = ranks.once(lambda: _results_folder(config.output_dir, source, subject, settings))

    records = []
    # A training run may still be going, and keeps its own status.
    keeps_status = ranks.main and run.record.subject is not None
    with (
        run.keeping_status() if keeps_status else nullcontext(),
        tracking(config.tracker, settings, run, ranks.main) as tracker,
    ):
        for benchmark in benchmarks:
            name = evaluation_name(subject, config.eval, evaluator.examples, benchmark, spec.prompt_edition)
            records.append(evaluator.score(run, name, benchmark, policy, snapshot))
            tracker.evaluation(records[-1])
    if ranks.main:
        html.write([Run.open(run.path)], run.path / "report.html")
        tables.show_scores(records)
        print(f"Predictions and report: {run.path}")
    return Evaluation(run, records)


def _refuse_settings(config: Config, source: str | None) -> None:
    if not config.eval.enabled:
        raise UsageError("eval=none leaves nothing to do. Take it out.")
    if config.resume or config.dry_run:
        raise UsageError(
            "resume and dry_run belong to train. To go on with an evaluation, repeat it with its output_dir."
        )
    if config.eval.endpoint.url and source is not None:
        raise UsageError(f"Both {source} and an endpoint were given. Score one of them.")
    if config.eval.endpoint.url and config.eval.guided != "off":
        raise UsageError("Guided decoding needs a local model. Pass eval.guided=off for an endpoint.")


def _policy_source(spec: ModelSpec, config: EvalConfig) -> tuple[PolicySource, bool]:
    """The source, and whether it decodes on a CPU. Each kind imports only the library that it needs."""
    if config.endpoint.url:
        from tooltune.inference.endpoint import EndpointPolicy

        name = config.endpoint.model or spec.model.name
        return EndpointPolicy(config.endpoint, spec.target, name, spec.edition), False

    from tooltune.inference.local import LocalSource
    from tooltune.inference.models import pick_device
    from tooltune.inference.tokenizers import load_format

    if not spec.card:
        load_format(spec)  # A wrong name is reported before any folder is made.
    return LocalSource(spec, config.batch_size), pick_device().type == "cpu"


def _snapshot(source: str | None, spec: ModelSpec, subject: ScoredModel) -> Snapshot:
    if subject.endpoint:
        return replace(BASE_MODEL, variant=subject.name)
    if source is None:
        return BASE_MODEL
    return Snapshot(spec.card.get("epoch"), spec.card.get("step"))


def _results_folder(output_dir: str | None, source: str | None, subject: ScoredModel, settings: Json) -> Run:
    """A run's own folder, unless output_dir names another. An earlier evaluation of the same model is continued."""
    if source and not output_dir and is_run(source):
        return Run.open(source)
    if not output_dir or not is_run(output_dir):
        return Run.create(output_dir, settings, RunRecord(subject=subject, template_edition=EDITION))
    run = Run.open(output_dir)
    is_own_folder = source is not None and run.path.resolve() == Path(source).expanduser().resolve()
    if is_own_folder or run.record.subject == subject:
        return run
    raise UsageError(f"{output_dir} holds the results of another model. Choose another output_dir.")
