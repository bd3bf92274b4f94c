"""Reads the tasks to sample. What comes of them is trained on, so they must be none that are scored."""

import logging
import re
from pathlib import Path

from tooltune.config import Filters
from tooltune.data_prep.filters import TraceFilter
from tooltune.data_prep.pipeline import tasks_at
from tooltune.envs import bfcl
from tooltune.errors import UsageError
from tooltune.store.runs import Run, is_run
from tooltune.trace import Trace
from tooltune.utils.files import read_journal
from tooltune.utils.similarity import words

log = logging.getLogger(__name__)

_BFCL_NAME = re.compile(r"BFCL_v\d|bfcl_eval|Berkeley-Function-Calling", re.IGNORECASE)
_NEVER_BFCL = "Training on it would spoil its scores. Give tasks of your own."


def read_tasks(path: str, tools: str | None, bfcl_dir: str | None) -> list[Trace]:
    """Those that repeat a query of BFCL are left out, with a warning."""
    if _BFCL_NAME.search(path) or (path.lower() in ("bfcl", *bfcl.NAMES) and not Path(path).exists()):
        raise UsageError(f"{path} is BFCL. {_NEVER_BFCL}")
    tasks = tasks_at(path, tools)
    trace_filter = TraceFilter(Filters(), bfcl.queries(bfcl_dir))
    own = [task for task in tasks if trace_filter.overlap(task) is None]
    if 2 * len(own) < len(tasks):
        raise UsageError(f"Most tasks of {path} are BFCL's. {_NEVER_BFCL}")
    if len(own) < len(tasks):
        log.warning("%d tasks repeat a query of BFCL, and are left out.", len(tasks) - len(own))
    return own


def warn_if_scored(tasks: list[Trace], source: str) -> None:
    """`source` is the model. If it is a run, it knows what it is scored on."""
    if not is_run(source):
        return
    scored = {tuple(words(query)) for query in _scored_queries(Run.open(source))}
    if count := sum(tuple(words(task.query)) in scored for task in tasks):
        log.warning(
            "%d of these tasks are also scored in %s. Training on their samples would flatter that score, "
            "so sample from other tasks.",
            count,
            source,
        )


def input_files(source: str) -> set[Path]:
    """The files that a run read, and would need to resume. A model that is no run has none."""
    if not is_run(source):
        return set()
    run = Run.open(source)
    files = (run.began_in / file for each in run.record.inputs for file in each.sha256)
    return {file.resolve() for file in files if file.exists()}


def _scored_queries(run: Run) -> list[str]:
    rows = [row for file in run.path.glob("eval/*tasks-*/episodes.jsonl") for row in read_journal(file)]
    queries = [next(each["content"] for each in row["messages"] if each["role"] == "user") for row in rows]
    files = [run.began_in / file for each in run.record.inputs if not each.trained_on for file in each.sha256]
    for file in filter(Path.is_file, [*files, run.path / "validation.jsonl"]):
        try:
            queries += [trace.query for trace in tasks_at(str(file), None)]
        except UsageError as error:
            log.warning("The tasks are not compared with %s, which is scored. %s", file, error)
    return queries
