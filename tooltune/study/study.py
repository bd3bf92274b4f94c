"""`tooltune study`: trains and scores each arm, then tests the findings."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tooltune import ranks as launch
from tooltune.config import Config, EvalConfig, StudyRun
from tooltune.data_prep.sources import resolve
from tooltune.envs import bfcl
from tooltune.envs.verdicts import Verdict, read_verdicts
from tooltune.errors import UsageError
from tooltune.evaluation.engine import Evaluator
from tooltune.evaluation.evaluate import evaluate
from tooltune.evaluation.suite import Suite
from tooltune.reporting import html, tables
from tooltune.store.records import FORMAT_VERSION, EvalRecord
from tooltune.store.runs import Run, fresh_folder, is_run, read_versioned, refuse_used
from tooltune.study import plan, verdicts
from tooltune.trace import Json
from tooltune.training.args import lora_config, trainer_args
from tooltune.training.job import release_memory
from tooltune.training.train import train
from tooltune.utils.files import write_json

log = logging.getLogger(__name__)

SUMMARY = "study.json"


def study(config: StudyRun) -> None:
    ranks = launch.current()
    arms = plan.arms(config)
    scorings = plan.scorings(arms)
    claims = plan.findings(config, scorings)
    ranks.once(lambda: _check_arms(arms))
    findings = ranks.once(lambda: [_with_scored_categories(each, scorings[each.better]) for each in claims])
    folder = ranks.once(lambda: _open(config.output_dir))
    log.info("The study's folder is %s. To go on after a stop, add output_dir=%s.", folder, folder)

    records: dict[str, EvalRecord] = {}
    judged: dict[str, list[Verdict]] = {}
    for arm in arms:
        path = folder / arm.name
        if arm.trained:
            _train(arm.config, path, ranks)
        for label, scoring in arm.scorings.items():
            log.info("Scoring %s.", label)
            evaluation = evaluate(replace(scoring, output_dir=str(path)), str(path) if arm.trained else None)
            records[label] = evaluation.records[0]
            judged[label] = read_verdicts(evaluation.run.eval_folder(records[label].name))
            release_memory()
    if ranks.main:
        _report(folder, arms, records, {finding.name: verdicts.judge(finding, judged) for finding in findings})


def _check_arms(arms: list[plan.Arm]) -> None:
    """Finds a mistake in the last arm before the first is trained."""
    for arm in arms:
        if arm.trained:
            resolve(arm.config.data.path)
            trainer_args(arm.config)
            lora_config(arm.config.lora, arm.config.model)
        for scoring in arm.scorings.values():
            suite = Suite(scoring.eval, on_cpu=True, tools=scoring.data.tools)
            if len(suite.benchmarks(scoring.eval.split)) > 1:
                raise UsageError(
                    "A scoring has one benchmark: eval.path, eval.tasks, or single-turn or multi-turn eval.categories. "
                    "Give each its own entry in study.scorings."
                )
            Evaluator(scoring.eval, launch.Ranks())


def _with_scored_categories(finding: plan.Finding, config: EvalConfig) -> plan.Finding:
    """Spells out groups such as `python`, and refuses a category that the study does not score."""
    if not finding.categories:
        return finding
    categories = bfcl.load(config.bfcl_dir).categories(finding.categories)
    scored = bfcl.load(config.bfcl_dir).categories(config.categories or "non_live")
    if missing := set(categories) - set([] if config.path or config.tasks else scored):
        raise UsageError(f"study.findings.{finding.name} needs {min(missing)}. Add it to eval.categories.")
    return replace(finding, categories=categories)


def _open(given: str | None) -> Path:
    folder = Path(given).expanduser() if given else fresh_folder("-study")
    if (folder / SUMMARY).exists():
        read_versioned(folder / SUMMARY)
    else:
        refuse_used(folder)
        write_json(folder / SUMMARY, {"format_version": FORMAT_VERSION})
    return folder


def _train(config: Config, path: Path, ranks: launch.Ranks) -> None:
    """With no scoring, so that an arm is its last epoch and nothing is chosen on the items that compare it."""
    config = replace(
        config,
        eval=EvalConfig(enabled=False, bfcl_dir=config.eval.bfcl_dir),
        output_dir=str(path),
        resume=str(path) if ranks.once(lambda: is_run(path)) else None,
    )
    log.info("Training %s.", path.name)
    # A finished arm goes through this too: it trains no step, and refuses changed settings or data.
    train(config, ranks.once(lambda: resolve(config.data.path)))


def _report(folder: Path, arms: list[plan.Arm], records: dict[str, EvalRecord], findings: dict[str, Json]) -> None:
    scores = {label: record.to_json() for label, record in records.items()}
    write_json(folder / SUMMARY, {"format_version": FORMAT_VERSION, "scores": scores, "findings": findings})
    html.write([Run.open(folder / arm.name) for arm in arms], folder / "report.html")
    by_items: dict[object, dict[str, EvalRecord]] = {}
    for label, record in records.items():
        sizes = [(category, counts.items) for category, counts in record.categories.items()]
        by_items.setdefault((record.benchmark, *sizes), {})[label] = record
    for group in by_items.values():
        _show_scores(group)
    for name, finding in findings.items():
        _show_finding(name, finding)
    print(f"Results: {folder / SUMMARY}. Report: {folder / 'report.html'}")


def _commonest(errors: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in Counter(errors).most_common(3))


def _show_scores(records: dict[str, EvalRecord]) -> None:
    rows = []
    for label, record in records.items():
        cells = [tables.interval(counts.strict, counts.total, counts.attempts) for counts in record.categories.values()]
        rows.append([label, *cells, tables.percent(record.score), _commonest(record.errors)])
    first = next(iter(records.values()))
    title = f"{tables.describe_items(first)}. Percent correct, strict, with 95% intervals."
    tables.show_table(title, ["arm", *first.categories, "mean", "commonest errors"], rows)


def _show_finding(name: str, finding: Json) -> None:
    header = ["category", "items", "points gained", "verdict", "errors mended", "errors made"]
    rows = []
    for category, compared in finding["comparisons"].items():
        gained = tables.points(compared["difference"], compared["interval"])
        errors = [_commonest(compared["errors_mended"]), _commonest(compared["errors_made"])]
        rows.append([category, compared["items"], gained, compared["verdict"], *errors])
    tables.show_table(f"{name}, that {finding['better']} beats {finding['than']}: {finding['verdict']}.", header, rows)
