"""`score` and `report`."""

import argparse
from pathlib import Path

from tooltune.envs import bfcl
from tooltune.envs.items import OWN_TASKS, OWN_TRACES
from tooltune.envs.predictions import older_rows_format
from tooltune.envs.verdicts import Verdict
from tooltune.errors import UsageError
from tooltune.evaluation import outputs
from tooltune.evaluation.engine import older_rows_of, tally_episodes
from tooltune.evaluation.stats import tally
from tooltune.formats import make_format
from tooltune.reporting import html, tables
from tooltune.store.records import EvalRecord
from tooltune.store.runs import Run, is_run, runs_in
from tooltune.trace import Json
from tooltune.utils.files import write_jsonl


def score(arguments: argparse.Namespace) -> None:
    rows = outputs.read_predictions(arguments.predictions)
    if arguments.output and arguments.output.resolve() == arguments.predictions.resolve():
        raise UsageError(f"{arguments.output} holds the predictions. Write the verdicts somewhere else.")
    if arguments.traces:
        verdicts, record = _score_own(arguments, rows)
    elif "messages" in rows[0][1]:
        raise UsageError(f"{arguments.predictions} holds conversations. Name their tasks with --traces FILE.")
    else:
        data = bfcl.load(arguments.bfcl_dir)
        fmt = make_format(arguments.target, arguments.trigger) if arguments.target else None
        verdicts = outputs.judge_predictions(rows, data, fmt)
        record = outputs.summarise(arguments.predictions.name, verdicts, data)
    if arguments.output:
        write_jsonl(arguments.output, (verdict.to_json() for verdict in verdicts))
    tables.show_scores([record])


def _score_own(arguments: argparse.Namespace, rows: list[tuple[str, Json]]) -> tuple[list[Verdict], EvalRecord]:
    if arguments.output and arguments.output.resolve() == Path(arguments.traces).resolve():
        raise UsageError(f"{arguments.output} holds the traces. Write the verdicts somewhere else.")
    if "messages" in rows[0][1]:
        episodes = outputs.judge_episodes(rows, arguments.traces, arguments.tools)
        verdicts = [episode.verdict for episode in episodes]
        benchmark, categories = OWN_TASKS, tally_episodes(episodes)
    else:
        run = arguments.predictions.resolve().parent.parent.parent
        is_stored = is_run(run) and not arguments.target
        fmt = older_rows_of(Run.open(run)) if is_stored else older_rows_format(arguments.target, arguments.trigger)
        verdicts = outputs.judge_own_steps(rows, arguments.traces, arguments.tools, fmt)
        benchmark, categories = OWN_TRACES, tally(verdicts)
    return verdicts, EvalRecord(
        name=arguments.predictions.name, benchmark=benchmark, split="stored", categories=categories
    )


def report(arguments: argparse.Namespace) -> None:
    runs = []
    for folder in arguments.runs:
        runs += runs_in(folder) or [Run.open(folder)]
    html.write(runs, arguments.output)
    print(f"Wrote {arguments.output}.")
