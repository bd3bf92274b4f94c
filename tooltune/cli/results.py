"""`score` and `report`."""

import argparse

from tooltune.envs import bfcl
from tooltune.errors import UsageError
from tooltune.evaluation import outputs
from tooltune.files import write_jsonl
from tooltune.formats import make_format
from tooltune.reporting import html, tables
from tooltune.runs import Run, runs_in


def score(arguments: argparse.Namespace) -> None:
    rows = outputs.read_predictions(arguments.predictions)
    if arguments.output and arguments.output.resolve() == arguments.predictions.resolve():
        raise UsageError(f"{arguments.output} holds the predictions. Write the verdicts somewhere else.")
    data = bfcl.load(arguments.bfcl_dir)
    fmt = make_format(arguments.target, arguments.trigger) if arguments.target else None
    verdicts = outputs.judge_predictions(rows, data, fmt)
    if arguments.output:
        write_jsonl(arguments.output, (verdict.to_json() for verdict in verdicts))
    tables.show_scores([outputs.summarise(arguments.predictions.name, verdicts, data)])


def report(arguments: argparse.Namespace) -> None:
    runs = []
    for folder in arguments.runs:
        runs += runs_in(folder) or [Run.open(folder)]
    html.write(runs, arguments.output)
    print(f"Wrote {arguments.output}.")
