"""`tooltune study`: trains and scores each arm, then tests the findings."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tooltune import ranks as launch
from tooltune.config import Config, EvalConfig, StudyRun
from tooltune.data_prep.sources import resolve
from tooltune.errors import UsageError
from tooltune.evaluation.command import evaluate
from tooltune.evaluation.engine import Evaluator
from tooltune.files import read_journal, write_json
from tooltune.reporting import html, tables
from tooltune.runs import FORMAT_VERSION, Run, fresh_folder, read_versioned, refuse_used
from tooltune.scoring import bfcl
from tooltune.scoring.stats import error_counts, mean_score
from tooltune.study import plan, verdicts
from tooltune.trace import Json
from tooltune.training import options
from tooltune.training.command import train
from tooltune.training.fit import release_memory

log = logging.getLogger(__name__)

SUMMARY = "study.json"


def study(config: StudyRun) -> None:
    ranks, arms = launch.current(), plan.arms(config)
    findings = plan.findings(config, [label for arm in arms for label in arm.scorings])
    findings = ranks.once(lambda: _checked(config, arms, findings))
    folder = ranks.once(lambda: _open(config.output_dir))
    log.info("The study's folder is %s. To go on after a stop, add output_dir=%s.", folder, folder)
    records: dict[str, Json] = {}
    rows: dict[str, list[Json]] = {}
    for arm in arms:
        path = folder / arm.name
        if arm.trained:
            _train(arm.config, path, ranks)
        for label, scoring in arm.scorings.items():
            log.info("Scoring %s.", label)
            run = evaluate(replace(scoring, output_dir=str(path)), str(path) if arm.trained else None)
            records[label] = run.metrics["scored"][0]
            rows[label] = read_journal(run.eval_folder(records[label]["name"]) / "verdicts.jsonl")
            release_memory()
    if ranks.main:
        judged = {finding.name: verdicts.judge(finding, rows) for finding in findings}
        write_json(folder / SUMMARY, {"format_version": FORMAT_VERSION, "scores": records, "findings": judged})
        html.write([Run.open(folder / arm.name) for arm in arms], folder / "report.html")
        _show_scores(records)
        _show_findings(judged)
        print(f"Results: {folder / SUMMARY}. Report: {folder / 'report.html'}")


def _checked(config: Config, arms: list[plan.Arm], findings: list[plan.Finding]) -> list[plan.Finding]:
    """Finds a mistake in the last arm before the first is trained. Gives the findings with their scored categories."""
    for arm in arms:
        if arm.trained:
            resolve(arm.config.data.path)
            options.sft_config(arm.config)
            options.lora_config(arm.config.lora, arm.config.model)
        for scoring in arm.scorings.values():
            (benchmark,) = Evaluator(scoring.eval, launch.Ranks(), True).benchmarks(scoring.eval.split)
    scored = {item.category for item in benchmark.items}
    named = [
        replace(each, categories=bfcl.load(config.eval.bfcl_dir).categories(each.categories))
        if each.categories
        else each
        for each in findings
    ]
    for finding in named:
        if missing := set(finding.categories) - scored:
            raise UsageError(f"study.findings.{finding.name} needs {min(missing)}. Add it to eval.categories.")
    return named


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
    config = replace(config, eval=EvalConfig(enabled=False, bfcl_dir=config.eval.bfcl_dir), output_dir=str(path))
    config = replace(config, resume=str(path) if ranks.once((path / "metrics.json").exists) else None)
    log.info("Training %s.", path.name)
    # A finished arm goes through this too: it trains no step, and refuses changed settings or data.
    train(config, ranks.once(lambda: resolve(config.data.path)))


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in Counter(counts).most_common(3))


def _show_scores(records: dict[str, Json]) -> None:
    first, rows = next(iter(records.values())), []
    for label, record in records.items():
        categories = record["categories"]
        cells = [tables.interval(counts["strict"], counts["total"]) for counts in categories.values()]
        rows.append([label, *cells, f"{100 * mean_score(categories):.1f}", _counted(error_counts(categories))])
    title = f"{tables.describe(first | {'guided': 'off', 'shots': 0})}. Percent correct, strict, with 95% intervals."
    tables.show_table(title, ["arm", *first["categories"], "mean", "commonest errors"], rows)


def _show_findings(judged: dict[str, Json]) -> None:
    for name, finding in judged.items():
        rows = [
            [
                category,
                each["items"],
                "{:+.1f} ({:+.0f} to {:+.0f})".format(*(100 * x for x in (each["difference"], *each["interval"]))),
                each["verdict"],
                _counted(each["errors_mended"]),
                _counted(each["errors_made"]),
            ]
            for category, each in finding["comparisons"].items()
        ]
        header = ["category", "items", "points gained", "verdict", "errors mended", "errors made"]
        tables.show_table(
            f"{name}, that {finding['better']} beats {finding['than']}: {finding['verdict']}.", header, rows
        )
