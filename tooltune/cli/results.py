"""`score` and `report`."""

import argparse
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tooltune.cli.sweeps import runs_in
from tooltune.data_prep.containers import entries
from tooltune.errors import UsageError, did_you_mean
from tooltune.files import write_jsonl
from tooltune.formats import make_format
from tooltune.reporting import html, tables
from tooltune.runs import Run
from tooltune.scoring import bfcl
from tooltune.scoring.checker import judge
from tooltune.scoring.predictions import from_row
from tooltune.scoring.stats import tally
from tooltune.trace import Json

log = logging.getLogger(__name__)


def _rows(path: Path) -> Iterator[tuple[str, Json]]:
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Name a predictions.jsonl.")
    for position, row, dropped in entries(path, lambda row: isinstance(row, dict) and "id" in row):
        where = f"{path}, {position}"
        if dropped or not isinstance(row, dict) or not isinstance(row.get("id"), str):
            raise UsageError(
                f"{where} is not a prediction ({dropped.detail if dropped else 'it has no id'}). Correct it."
            )
        if row.get("status") not in (None, "ok", "cut_off", "failed"):
            raise UsageError(f"{where} has status {row['status']!r}. Use ok, cut_off or failed.")
        yield where, row


def score(arguments: argparse.Namespace) -> None:
    rows = list(_rows(arguments.predictions))
    if not rows:
        raise UsageError(f"{arguments.predictions} holds no predictions. Name a predictions.jsonl.")
    if arguments.output and arguments.output.resolve() == arguments.predictions.resolve():
        raise UsageError(f"{arguments.output} holds the predictions. Write the verdicts somewhere else.")
    data = bfcl.load(arguments.bfcl_dir)
    items = {item.id: item for item in data.everything()}
    fmt = make_format(arguments.target, arguments.trigger) if arguments.target else None
    verdicts = []
    for where, row in rows:
        if row["id"] not in items:
            hint = did_you_mean(row["id"], items)
            raise UsageError(
                f"{where}: {data.name} has no item {row['id']}.{hint} For another version, pass --bfcl-dir."
            )
        reply = from_row(row)
        if fmt and isinstance(row.get("text"), str):
            reply = replace(fmt.parse(reply.text), status=reply.status)
        elif "calls" not in row and reply.status != "failed":
            raise UsageError(f"{where} has no calls. Give calls, or give text and pass --target.")
        verdicts.append(judge(items[row["id"]], reply))
    if arguments.output:
        write_jsonl(arguments.output, (verdict.to_json() for verdict in verdicts))
    ids, categories = {verdict.id for verdict in verdicts}, tally(verdicts)
    if len(ids) < len(verdicts):
        log.warning("%d predictions repeat an id. The table counts each of them.", len(verdicts) - len(ids))
    splits = {bfcl.split_of(each) for each in ids}
    split = splits.pop() if len(splits) == 1 else "all"
    if missing := len(data.benchmark(list(categories), split, None).items) - len(ids):
        log.warning("%d items of these categories have no prediction, and are not counted.", missing)
    record = {"benchmark": data.name, "split": split, "sampled": missing > 0, "guided": "off", "shots": 0}
    tables.show_scores([record | {"categories": categories}])


def report(arguments: argparse.Namespace) -> None:
    runs = [run for folder in arguments.runs for run in runs_in(folder) or [Run.open(folder)]]
    html.write(runs, arguments.output)
    print(f"Wrote {arguments.output}.")
