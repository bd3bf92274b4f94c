"""`tooltune toolformer`: annotate text with calls, train on it, and score it three ways."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from tooltune import ranks as launch
from tooltune.config import EvalConfig, ToolformerRun
from tooltune.data_prep.ledger import Dropped, Ledger, Record
from tooltune.data_prep.sources import Source
from tooltune.errors import RunError, UsageError
from tooltune.evaluation.engine import Evaluator
from tooltune.evaluation.local import opener
from tooltune.files import write_json
from tooltune.generation import models
from tooltune.generation.decoding import only_full_attention
from tooltune.generation.models import LoadedModel
from tooltune.generation.pretrained import load_config, pinned
from tooltune.reporting import tables
from tooltune.runs import Run
from tooltune.scoring.items import Benchmark
from tooltune.scoring.stats import mean_score
from tooltune.toolformer import problems, texts
from tooltune.toolformer.annotate import FUNNEL, Annotator, annotate_all, kept_calls, summary
from tooltune.toolformer.decoding import TextGenerator
from tooltune.toolformer.tools import TextTool, calendar, load_tools
from tooltune.toolformer.wire import Wire
from tooltune.trace import Json
from tooltune.training import resume
from tooltune.training.command import check_setup, running
from tooltune.training.data import describe_inputs
from tooltune.training.examples import Encoded, Step, join_steps
from tooltune.training.fit import Job, fit, release_memory

log = logging.getLogger(__name__)


def toolformer(config: ToolformerRun) -> Run | None:
    ranks, options = launch.current(), config.toolformer
    path = options.text or texts.SAMPLE
    found, ledger = ranks.each(lambda: texts.read_texts(path, options.limit))
    tools = ranks.each(lambda: load_tools(options))
    _, tokenizer, fmt = check_setup(config, ranks)
    _check_model(config)
    wire = Wire(tokenizer, options.markers)
    benchmark = _benchmark(config, wire)
    if any(tool.function is calendar for tool in tools) and (undated := sum(not text.date for text in found)):
        log.warning("%d texts have no date field, so the calendar skips them.", undated)
    if config.dry_run:
        print(f"{len(found)} of {ledger.read} texts would be annotated with {', '.join(tool.name for tool in tools)}.")
        return None
    files = [Source(str(name), (Path(name).expanduser(),)) for name in (options.text, options.corpus) if name]
    model = {"name": config.model.name, "revision": pinned(config.model).revision}
    run = ranks.once(lambda: resume.open_run(config, model=model, target="toolformer", inputs=describe_inputs(files)))
    log.info("Annotating %d texts. The run folder is %s.", len(found), run.path)
    with running(config, ranks, run, tokenizer, fmt) as job:
        make = partial(Annotator, wire=wire, tools=tools, config=options, seed=config.seed)
        rows = annotate_all(found, run.path / "annotations.jsonl", ranks, lambda: job.load(None).model, make)
        release_memory()
        dataset = _dataset(found, rows, wire, tokenizer.eos_token_id, ledger, config)
        run.metrics["toolformer"] = {name: tool["funnel"] for name, tool in summary(rows).items()}
        ranks.once(lambda: _report(run, ledger, summary(rows)))
        if not dataset:
            raise RunError("No call was kept, so there is nothing to train on. Add text, or lower toolformer.tau_f.")
        fit(job, dataset, None, toolformer={"markers": options.markers, "tools": [tool.name for tool in tools]})
        release_memory()
        if benchmark:
            _score(job, config, tools, benchmark)
    if ranks.main:
        print(f"Adapter: {run.adapter}. Report: {run.path / 'report.html'}")
    return run


def _check_model(config: ToolformerRun) -> None:
    found = load_config(config.model)
    window = getattr(found.get_text_config(), "sliding_window", None)
    kinds = set(getattr(found.get_text_config(), "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    needed = 2 * config.toolformer.max_text_tokens + 512
    if not only_full_attention(found) and (kinds or not window or window < needed):
        raise UsageError(
            f"Annotation needs rotary attention over {needed} tokens in every layer, which {config.model.name} "
            "lacks. Use another model."
        )
    if needed > models.context_length(found):
        raise UsageError(f"Annotation needs {needed} tokens of context. Lower toolformer.max_text_tokens.")


def _benchmark(config: ToolformerRun, wire: Wire) -> Benchmark | None:
    name = config.toolformer.problems or (None if config.toolformer.text else problems.SAMPLE)
    if config.eval.enabled and name is None:
        log.warning("Nothing is scored. To score word problems, pass toolformer.problems=FILE.")
    limit = None if config.eval.limit == "auto" else config.eval.limit
    return problems.benchmark(name, limit, wire) if config.eval.enabled and name else None


def _dataset(
    found: Sequence[texts.Text], rows: Sequence[Json], wire: Wire, end: int, ledger: Ledger, config: ToolformerRun
) -> list[Encoded]:
    """Step 4. Every token has a label, and a text with no kept call is left out."""
    dataset, size = [], config.toolformer.max_text_tokens
    for text, row in zip(found, rows, strict=True):
        ids = wire.encode(text.text)
        if not (calls := kept_calls(row)):
            ledger.drop(Record(config.toolformer.text or "the built-in text", text.position), Dropped("no_call_kept"))
            continue
        ledger.repaired.update(["cut_to_max_text_tokens"] * (len(ids) > size))
        whole = wire.start + wire.inserted(ids[:size], calls) + [end] * (len(ids) <= size)
        dataset.append(join_steps([Step(np.array(whole, np.int32), prompt=1)]))
    ledger.kept = ledger.traces = ledger.steps = len(dataset)
    return dataset


def _report(run: Run, ledger: Ledger, tools: Json) -> None:
    write_json(run.path / "data_report.json", ledger.report() | {"tools": tools})
    tables.show_table(
        "Calls by tool", ["tool", *FUNNEL], [[name, *tool["funnel"].values()] for name, tool in tools.items()]
    )
    calls = [
        [kind, f"{call['gain']:+.2f}", call["context"]]
        for tool in tools.values()
        for kind in ("best", "worst")
        for call in tool[kind]
    ]
    tables.show_table("Loss gains", ["", "gain", "call in its text"], calls)


def _score(job: Job, config: ToolformerRun, tools: Sequence[TextTool], benchmark: Benchmark) -> None:
    evaluator, options = (
        Evaluator(EvalConfig(batch_size=config.eval.batch_size), job.ranks, on_cpu=False),
        config.toolformer,
    )
    tuned, best = cache(partial(job.load, job.run.adapter)), job.run.metrics["best"]
    place = {"epoch": best["epoch"], "step": best["step"]}
    ways: dict[str, tuple[Callable[[], LoadedModel], int, Json]] = {
        "base": (partial(job.load, None), 0, {"epoch": 0, "step": 0}),
        "calls-off": (tuned, 0, place | {"variant": "calls off"}),
        "calls-on": (tuned, options.max_calls, place | {"variant": "calls on"}),
    }
    records = []
    for name, (load, calls, facts) in ways.items():
        make = partial(
            TextGenerator,
            tools=tools,
            config=options,
            max_calls=calls,
            words=problems.ANSWER_TOKENS,
            batch_size=config.eval.batch_size,
        )
        records.append(evaluator.score(job.run, f"test-{name}", benchmark, opener(load, config.eval, make), **facts))
        job.tracker.evaluation(records[-1])
    best["score"] = mean_score(records[-1]["categories"])
    if job.ranks.main:
        tables.show_scores(records)
