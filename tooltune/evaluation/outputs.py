"""`tooltune score`: verdicts for predictions that were made anywhere, and for stored episodes, with no model."""

import logging
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tooltune.data_prep.containers import entries
from tooltune.data_prep.pipeline import tasks_at, traces_at
from tooltune.data_prep.tool_lists import open_tools
from tooltune.envs import bfcl
from tooltune.envs.bfcl.checker import judge
from tooltune.envs.bfcl.multi_turn import MultiTurnItem, judge_turns
from tooltune.envs.items import Item
from tooltune.envs.journal import episode_from_row
from tooltune.envs.predictions import from_row, read_calls
from tooltune.envs.rollout import Episode
from tooltune.envs.scorers import steps
from tooltune.envs.task_sets import own_tasks
from tooltune.envs.toolbox import ToolAccess
from tooltune.envs.verdicts import Verdict
from tooltune.errors import UsageError, did_you_mean
from tooltune.evaluation.stats import tally
from tooltune.formats.base import Format
from tooltune.store.records import EvalRecord
from tooltune.tools.executor import START_SECONDS
from tooltune.trace import Call, Json

log = logging.getLogger(__name__)


def read_predictions(path: Path) -> list[tuple[str, Json]]:
    """Each row, after the place where it stands in the file."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Name a predictions.jsonl.")
    rows = list(_checked_rows(path))
    if not rows:
        raise UsageError(f"{path} holds no predictions. Name a predictions.jsonl.")
    first_at: dict[tuple[str, str], str] = {}
    for where, row in rows:
        if (earlier := first_at.setdefault((row["id"], str(row.get("attempt", 0))), where)) != where:
            raise UsageError(f"{where} repeats the id {row['id']} of {earlier}. Give one prediction for each item.")
    return rows


def _checked_rows(path: Path) -> Iterator[tuple[str, Json]]:
    for position, row, dropped in entries(path, lambda row: isinstance(row, dict) and "id" in row):
        where = f"{path}, {position}"
        if dropped or not isinstance(row, dict) or not isinstance(row.get("id"), str):
            why = dropped.detail if dropped else "it has no id"
            raise UsageError(f"{where} is not a prediction ({why}). Correct it.")
        if row.get("status") not in (None, "ok", "cut_off", "failed"):
            raise UsageError(f"{where} has status {row['status']!r}. Use ok, cut_off or failed.")
        yield where, row


def judge_predictions(rows: Sequence[tuple[str, Json]], data: bfcl.Bfcl, fmt: Format | None) -> list[Verdict]:
    """With a format, each row's text is parsed in it. Otherwise the row must give its calls."""
    items: dict[str, Item | MultiTurnItem] = {item.id: item for item in data.everything()}
    if any(row["id"].startswith("multi_turn") for _, row in rows):
        items |= {item.id: item for item in data.multi_turn_sample("multi_turn", "all", None)[0]}
    verdicts = []
    for where, row in rows:
        item = items.get(row["id"])
        if item is None:
            hint = did_you_mean(row["id"], items)
            raise UsageError(
                f"{where}: {data.name} has no item {row['id']}.{hint} For another version, pass --bfcl-dir."
            )
        if isinstance(item, MultiTurnItem):
            verdicts.append(judge_turns(item, _turns(where, row)))
            continue
        reply = from_row(row)
        if fmt and isinstance(row.get("text"), str):
            reply = replace(fmt.parse(reply.text, item.tools), status=reply.status)
        elif "calls" not in row and reply.status != "failed":
            raise UsageError(f"{where} has no calls. Give calls, or give text and pass --target.")
        verdicts.append(judge(item, reply))
    return verdicts


def _turns(where: str, row: Json) -> list[list[tuple[Call, ...] | None]]:
    """A step is a list of calls, or null for output that did not parse. An item that failed has no turns."""
    if row.get("status") == "failed":
        return []
    turns = row.get("turns")
    is_nested = isinstance(turns, list) and all(isinstance(steps, list) for steps in turns)
    if not is_nested or any(step is not None and read_calls(step) is None for steps in row["turns"] for step in steps):
        raise UsageError(
            f'{where} is for a multi-turn item, so it needs "turns": for each user turn, a list of steps, '
            'each a list of {"name", "arguments"}. Correct it.'
        )
    return [[read_calls(step) for step in steps] for steps in row["turns"]]


def summarise(name: str, verdicts: Sequence[Verdict], data: bfcl.Bfcl) -> EvalRecord:
    """Tallies the verdicts, and warns of items that have none."""
    ids = {verdict.id for verdict in verdicts}
    if failed := sum(verdict.error == "failed" for verdict in verdicts):
        log.warning("%d predictions failed to generate, and count as wrong.", failed)
    splits = {bfcl.split_of(each) for each in ids}
    split = splits.pop() if len(splits) == 1 else "all"
    categories = tally(verdicts)
    single_turn = data.benchmark(list(categories), split, None).items
    multi_turn, _ = data.multi_turn_sample(list(categories), split, None)
    missing = len(single_turn) + len(multi_turn) - len(ids)
    if missing:
        log.warning("%d items of these categories have no prediction, and are not counted.", missing)
    return EvalRecord(name=name, benchmark=data.name, split=split, sampled=missing > 0, categories=categories)


def judge_own_steps(rows: Sequence[tuple[str, Json]], traces: str, tools: str | None, fmt: Format) -> list[Verdict]:
    """For the predictions that `eval.path` saved. `fmt` reads those of the first releases."""
    items = {item.id: item for item in steps.benchmark(traces_at(traces, tools), None).items}
    _check_ids(rows, items, traces)
    return [steps.judge(items[row["id"]], from_row(row, fmt)) for _, row in rows]


def judge_episodes(rows: Sequence[tuple[str, Json]], traces: str, tools: str | None) -> list[Episode]:
    """For the episodes that `eval.tasks` or `sample` saved. `tools` gives schemas and marks, and none is run."""
    executor = open_tools(tools, START_SECONDS).executor if tools else None
    tasks = own_tasks(tasks_at(traces, tools), ToolAccess(executor) if executor else None)
    _check_ids(rows, {task.id for task in tasks.tasks}, traces)
    assert tasks.rescore
    episodes = []
    for where, row in rows:
        try:
            stored = episode_from_row(row)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{where} is not an episode. Name an episodes.jsonl that tooltune wrote.") from error
        episodes.append(tasks.rescore(stored))
    if unfinished := episodes.count(None):
        raise UsageError(
            f"{unfinished} of {len(rows)} attempts would go on under today's rules, so they need the model. "
            "Repeat the eval command, which plays only those again."
        )
    return list(filter(None, episodes))


def _check_ids(rows: Sequence[tuple[str, Json]], known: Container[str], traces: str) -> None:
    for where, row in rows:
        if row["id"] not in known:
            raise UsageError(f"{where}: {traces} has no item {row['id']}. Name the file that was scored.")
