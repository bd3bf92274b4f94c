"""Writes an evaluation's verdicts, and its failures with what is needed to understand them."""

from collections.abc import Sequence
from pathlib import Path

from tooltune.envs.items import Benchmark, Item
from tooltune.envs.rollout import Episode
from tooltune.envs.task_sets import TaskSet
from tooltune.reporting.conversations import as_text
from tooltune.trace import Json, Turn
from tooltune.utils.files import write_jsonl


def write_verdicts(folder: Path, benchmark: Benchmark | TaskSet, episodes: Sequence[Episode]) -> None:
    failed = [episode for episode in episodes if not episode.verdict.strict]
    if isinstance(benchmark, Benchmark):
        items = {item.id: item for item in benchmark.items}
        failures = [_failed_step(episode, items[episode.trace.id]) for episode in failed]
    else:
        failures = [_failed_conversation(episode, benchmark.reference(episode.trace.id)) for episode in failed]
    write_jsonl(folder / "verdicts.jsonl", map(_verdict, episodes))
    write_jsonl(folder / "failures.jsonl", failures)


def _verdict(episode: Episode) -> Json:
    row = episode.verdict.to_json()
    return row | {"attempt": episode.attempt} if episode.attempt else row


def _failed_step(episode: Episode, item: Item) -> Json:
    expected = "an answer in words" if item.needs_words else item.expected
    return _verdict(episode) | {"question": item.question, "expected": expected, "output": episode.replies[-1].text}


def _failed_conversation(episode: Episode, reference: Sequence[Turn]) -> Json:
    sides = {"expected": as_text(reference), "output": as_text(episode.trace.turns)}
    return _verdict(episode) | {"question": episode.trace.query, **sides}
