"""`tooltune toolformer`: annotate text with calls, train on it, and score it three ways."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tooltune import ranks as launch
from tooltune.config import AUTO, EvalConfig, ModelConfig, ToolformerConfig, ToolformerRun
from tooltune.data_prep.ledger import Ledger, Record
from tooltune.data_prep.sources import Source
from tooltune.envs.items import Benchmark
from tooltune.errors import RunError, UsageError
from tooltune.evaluation.engine import BASE_MODEL, Evaluator, Snapshot
from tooltune.inference import models
from tooltune.inference.kv_cache import only_full_attention
from tooltune.inference.local import LocalSource
from tooltune.inference.pretrained import load_config
from tooltune.messages.faults import Dropped
from tooltune.reporting import tables
from tooltune.store.records import InputRecord, RunRecord
from tooltune.store.runs import Claim, Run
from tooltune.toolformer import problems, texts
from tooltune.toolformer.annotate import FUNNEL, Annotation, annotate_all, summary
from tooltune.toolformer.decoding import CallRules, TextSource
from tooltune.toolformer.tools import TextTool, load_tools
from tooltune.toolformer.wire import Wire
from tooltune.trace import Json
from tooltune.training import resume
from tooltune.training.data.datum import Datum, Example
from tooltune.training.data.encode import describe_inputs
from tooltune.training.fit import fit
from tooltune.training.job import Job, Setup, check_setup, release_memory, running
from tooltune.utils.files import write_json

log = logging.getLogger(__name__)


def toolformer(config: ToolformerRun) -> Run | None:
    """The finished run, or None after a dry run."""
    ranks = launch.current()
    if config.model.adapter or config.method != "sft" or config.data.replay:
        raise UsageError("model.adapter, method and data.replay belong to train. Leave them out.")
    if config.trainer["num_train_epochs"] == AUTO:
        raise UsageError("trainer.num_train_epochs=auto belongs to train. Give a number.")
    options = config.toolformer
    found, ledger = ranks.each(lambda: texts.read_texts(options.text or texts.SAMPLE, options.limit))
    tools = ranks.each(lambda: load_tools(options))
    with Claim() as claim:
        setup = check_setup(config, ranks, claim)
        _check_model(config.model, options.max_text_tokens)
        wire = Wire(setup.tokenizer, options.markers)
        benchmark = _benchmark(options, config.eval, wire)
        if any(tool.needs_date for tool in tools) and (undated := sum(not text.date for text in found)):
            log.warning("%d texts have no date field, so the calendar skips them.", undated)
        names = [tool.name for tool in tools]
        if config.dry_run:
            print(f"{len(found)} of {ledger.read} texts would be annotated with {', '.join(names)}.")
            return None

        run = ranks.once(lambda: resume.open_run(config, _facts(options, setup), claim))
        log.info("Annotating %d texts. The run folder is %s.", len(found), run.path)
        with running("toolformer", config, setup, ranks, run) as job:
            annotations = annotate_all(job, found, wire, tools, options)
            release_memory()
            dataset = _dataset(found, annotations, wire, ledger, options)
            _report(job, ledger, summary(annotations))
            if not dataset:
                raise RunError(
                    "No call was kept, so there is nothing to train on. Add text, or lower toolformer.tau_f."
                )
            fit(job, dataset, scorer=None, card_facts={"toolformer": {"markers": options.markers, "tools": names}})
            release_memory()
            if benchmark:
                _score(job, options, tools, benchmark, config.eval.batch_size)
    if ranks.main:
        print(f"Adapter: {run.adapter}. Report: {run.path / 'report.html'}")
    return run


def _check_model(model: ModelConfig, max_text_tokens: int) -> None:
    found = load_config(model)
    window = getattr(found.get_text_config(), "sliding_window", None) or 0
    kinds = set(getattr(found.get_text_config(), "layer_types", None) or ())
    needed = 2 * max_text_tokens + 512  # The prompt's examples, and the text as both input and output.
    sees_enough = kinds <= {"full_attention", "sliding_attention"} and window >= needed
    if not only_full_attention(found) and not sees_enough:
        raise UsageError(
            f"Annotation needs rotary attention over {needed} tokens in every layer, which {model.name} "
            "lacks. Use another model."
        )
    if needed > models.context_length(found):
        raise UsageError(f"Annotation needs {needed} tokens of context. Lower toolformer.max_text_tokens.")


def _benchmark(options: ToolformerConfig, scoring: EvalConfig, wire: Wire) -> Benchmark | None:
    if not scoring.enabled:
        return None
    if options.text and not options.problems:
        log.warning("Nothing is scored. To score word problems, pass toolformer.problems=FILE.")
        return None
    limit = None if scoring.limit == "auto" else scoring.limit
    return problems.benchmark(options.problems or problems.SAMPLE, limit, wire)


def _facts(options: ToolformerConfig, setup: Setup) -> RunRecord:
    """What a resumed run must find unchanged."""
    files = [Source(name, (Path(name).expanduser(),)) for name in (options.text, options.corpus) if name]
    inputs = tuple(InputRecord(**source) for source in describe_inputs(files))
    return RunRecord(model=setup.starting_model, target="toolformer", inputs=inputs)


def _dataset(
    found: Sequence[texts.Text],
    annotations: Sequence[Annotation],
    wire: Wire,
    ledger: Ledger,
    options: ToolformerConfig,
) -> list[Example]:
    """Stage 4. Every token has a label, and a text with no kept call is left out."""
    dataset = []
    for text, annotation in zip(found, annotations, strict=True):
        if not annotation.kept_calls:
            ledger.drop(Record(options.text or "the built-in text", text.position), Dropped("no_call_kept"))
            continue
        ids = wire.encode(text.text)
        whole = wire.start + wire.inserted(ids[: options.max_text_tokens], annotation.kept_calls)
        if len(ids) > options.max_text_tokens:
            ledger.repaired["cut_to_max_text_tokens"] += 1
        else:
            whole += wire.end
        tokens = Datum(np.array(whole, np.int32), labelled=np.arange(len(whole)) > 0)
        dataset.append(Example([tokens], row_tokens=len(whole)))
    ledger.kept = len(dataset)
    ledger.traces = len(dataset)
    ledger.steps = len(dataset)
    return dataset


def _report(job: Job, ledger: Ledger, tools: dict[str, Json]) -> None:
    job.run.record.toolformer = {name: tool["funnel"] for name, tool in tools.items()}
    job.ranks.once(lambda: write_json(job.run.path / "data_report.json", ledger.report() | {"tools": tools}))
    if not job.ranks.main:
        return
    funnels = [[name, *tool["funnel"].values()] for name, tool in tools.items()]
    tables.show_table("Calls by tool", ["tool", *FUNNEL], funnels)
    calls = []
    for tool in tools.values():
        for kind in ("best", "worst"):
            calls += [[kind, f"{call['gain']:+.2f}", call["context"]] for call in tool[kind]]
    tables.show_table("Loss gains", ["", "gain", "call in its text"], calls)


def _score(
    job: Job, options: ToolformerConfig, tools: Sequence[TextTool], benchmark: Benchmark, batch_size: int | None
) -> None:
    """The base model, then the tuned one with calls forbidden, then with calls allowed."""
    evaluator = Evaluator(EvalConfig(max_new_tokens=problems.ANSWER_TOKENS, batch_size=batch_size), job.ranks)
    best = job.run.record.best
    assert best is not None
    records = []

    def score(name: str, model: LocalSource, max_calls: int, snapshot: Snapshot) -> None:
        rules = CallRules(tools, max_calls, options.top_k, options.max_call_tokens)
        source = TextSource(model, options.markers, rules, batch_size)
        records.append(evaluator.score(job.run, name, benchmark, source, snapshot))
        job.tracker.evaluation(records[-1])

    score("test-base", LocalSource(job.setup.spec(), batch_size, job.setup.device), 0, BASE_MODEL)
    tuned = LocalSource(job.setup.spec(job.run.adapter), batch_size, job.setup.device)
    score("test-calls-off", tuned, 0, Snapshot(best.epoch, best.update, "calls off"))
    score("test-calls-on", tuned, options.max_calls, Snapshot(best.epoch, best.update, "calls on"))
    best.score = records[-1].score
    if job.ranks.main:
        tables.show_scores(records)
