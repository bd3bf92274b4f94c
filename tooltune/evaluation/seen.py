"""Which scored items a run was trained on, so that they are counted apart from the held-out ones."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from tooltune.data_prep.pipeline import tasks_at
from tooltune.envs.items import Benchmark
from tooltune.envs.task_sets import TaskSet
from tooltune.errors import UsageError, first_line
from tooltune.store.runs import Run, read_settings, run_of
from tooltune.trace import Trace, Turn
from tooltune.utils.files import digest, file_digest, read_json, write_json
from tooltune.utils.similarity import words

log = logging.getLogger(__name__)

FILE = "trained_requests.json"
_COURTESY = re.compile(
    r"\b(thanks( a lot| so much| in advance)?|thank you( very much| so much)?|thx|cheers|please|pls|plz|kindly|asap"
    r"|hi|hey|hello|(can|could|would) you|danke|bitte|merci|gracias|por favor|grazie)\b"
)


def request_keys(turns: Sequence[Turn]) -> list[str]:
    """For each user turn, a hash of all that the user has said so far, without case, punctuation or courtesies."""
    said = (_COURTESY.sub("", " ".join(words(turn.content))).split() for turn in turns if turn.role == "user")
    return list(accumulate(said, lambda key, message: digest([key, message])[:16], initial=""))[1:]


def save_requests(run: Path, keys: Iterable[str]) -> None:
    write_json(run / FILE, sorted(keys))


def add_validation(run: Path) -> None:
    """For a run whose validation split has joined its training data."""
    save_requests(run, {*read_json(run / FILE), *_keys(tasks_at(str(run / "validation.jsonl"), None))})


def trained_requests(folder: str | Path | None) -> frozenset[str]:
    """The keys of the run in this folder or above this adapter, and of the runs that it goes on from."""
    keys: set[str] = set()
    for run in _lineage(folder):
        keys.update(read_json(run.path / FILE) if (run.path / FILE).exists() else _from_inputs(run))
    return frozenset(keys)


def seen_ids(benchmark: Benchmark | TaskSet, trained: frozenset[str]) -> set[str]:
    if not (benchmark.is_own and trained):
        return set()
    if isinstance(benchmark, TaskSet):
        turns = {task.id: benchmark.reference(task.id) for task in benchmark.tasks}
    else:
        turns = {item.id: item.turns for item in benchmark.items}
    return {name for name, each in turns.items() if trained.intersection(request_keys(each)[-1:])}


def _lineage(folder: str | Path | None) -> Iterator[Run]:
    visited = set()
    while folder and (run := run_of(folder)) and run.path not in visited:
        visited.add(run.path)
        if run.record.subject is None:
            yield run
        earlier = read_settings(run.path).get("model", {}).get("adapter") if run.record.model else None
        folder = earlier and run.began_in / Path(earlier).expanduser()


def _from_inputs(run: Run) -> set[str]:
    """The first releases kept no keys, so the training files are read again, less what the run held out."""
    began_in = run.began_in
    tools = read_settings(run.path).get("data", {}).get("tools")
    tools = str(began_in / tools) if tools and (began_in / tools).exists() else tools
    files = {
        began_in / name: hashed for each in run.record.inputs if each.trained_on for name, hashed in each.sha256.items()
    }
    try:
        for file, hashed in files.items():
            if not file.is_file() or file_digest(file) != hashed:
                raise UsageError(f"{file} has changed or moved")
        traces = tasks_at(list(map(str, files)), tools) if files else []
        validation = run.path / "validation.jsonl"
        return _keys(traces) - _keys(tasks_at(str(validation), None) if validation.exists() else [])
    except UsageError as error:
        log.warning("Items that %s was trained on cannot be told from held-out ones: %s.", run.path, first_line(error))
        return set()


def _keys(traces: Iterable[Trace]) -> set[str]:
    return {key for trace in traces for key in request_keys(trace.turns)}
