"""One evaluation: generate what is not saved yet, judge it all, and record the result."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tooltune.config import EvalConfig
from tooltune.data_prep.pipeline import read_traces
from tooltune.errors import Stopped, UsageError
from tooltune.files import append_journal, read_journal, write_jsonl
from tooltune.formats.grammar import Constraint
from tooltune.generation.request import Policy, Request, Sampling
from tooltune.generation.shots import Shots
from tooltune.ranks import Ranks
from tooltune.runs import Run
from tooltune.scoring import bfcl, own
from tooltune.scoring.items import Benchmark, Item
from tooltune.scoring.predictions import from_row, to_row
from tooltune.scoring.stats import tally
from tooltune.trace import Json, Trace

log = logging.getLogger(__name__)

# Called only if something is left to generate, so that scoring saved predictions loads no model.
Opener = Callable[[], AbstractContextManager[Policy]]

CPU_SAMPLE, CPU_SAMPLE_OWN = 8, 100


def traces_at(paths: Any) -> list[Trace]:
    traces, report = read_traces(paths)
    if report["steps_dropped"] or report["dropped"]:
        log.warning("Left out of %s: records %s, steps %s.", paths, report["dropped"], report["steps_dropped"])
    return traces


class Evaluator:
    def __init__(self, config: EvalConfig, ranks: Ranks, on_cpu: bool, held_out: Sequence[Trace] = ()) -> None:
        self._config, self._ranks, self._on_cpu = config, ranks, on_cpu
        self.own_traces = traces_at(config.path) if config.path else list(held_out)
        self._categories = config.categories or (None if self.own_traces else "non_live")
        self._constraint = None if config.guided == "off" else Constraint(schema=config.guided == "schema")
        self.examples = traces_at(config.shots_path) if config.shots else []
        self._shots = Shots(self.examples, config.shots, config.shots_by == "similarity")

    def _limit(self, sample: int, split: str) -> int | None:
        if self._config.limit != "auto":
            return self._config.limit
        return sample if self._on_cpu and split != "all" else None

    def benchmarks(self, split: str) -> list[Benchmark]:
        """The user's own traces come first, if there are any."""
        found = [own.benchmark(self.own_traces, self._limit(CPU_SAMPLE_OWN, split))] if self.own_traces else []
        if self._categories:
            found.append(
                bfcl.load(self._config.bfcl_dir).benchmark(self._categories, split, self._limit(CPU_SAMPLE, split))
            )
        if not all(benchmark.items for benchmark in found):
            raise UsageError(
                f"The {split} split has no items in these categories. Choose others, or another eval.split."
            )
        return found

    def score(self, run: Run, name: str, benchmark: Benchmark, opener: Opener, **facts: Any) -> Json:
        """Adds the record to the run's metrics, which the caller saves."""
        folder, ranks = run.eval_folder(name), self._ranks
        done = ranks.once(lambda: _reopen(folder))
        if todo := [item for item in benchmark.items if item.id not in done]:
            with tqdm(
                total=len(todo), desc=f"Scoring {name}", leave=False, disable=None if ranks.main else True
            ) as bar:
                for rows in self._generate(todo, opener):
                    if ranks.main:
                        append_journal(folder / "predictions.jsonl", rows)
                    bar.update(len(rows))
                    if ranks.stop_requested():
                        raise Stopped(f"Stopped while scoring. Go on with: tooltune train resume={run.path}")
        record = {
            "name": name,
            **facts,
            "benchmark": benchmark.name,
            "split": benchmark.split,
            "sampled": benchmark.sampled,
            "guided": self._config.guided,
            "shots": self._config.shots,
            **ranks.once(lambda: _judge(folder, benchmark)),
        }
        run.add_eval(record)
        return record

    def _generate(self, items: list[Item], opener: Opener) -> Iterator[list[Json]]:
        ranks = self._ranks
        mine = items[ranks.rank :: ranks.size]

        def rows() -> Iterator[Json]:
            with opener() as generator:
                sampling = Sampling(self._config.max_new_tokens)
                plain = [Request(item.tools, item.turns, self._constraint, sampling=sampling) for item in mine]
                requests = [self._shots.add(request) for request in plain]
                for index, reply in generator.replies(requests):
                    yield to_row(mine[index].id, reply)

        # Ranks meet after every item, or every batch if there are several, and one with nothing left still comes.
        source, size = rows(), 1 if ranks.size == 1 else self._config.batch_size
        try:
            while parts := sum(
                ranks.gather(ranks.each(lambda: [row for _, row in zip(range(size), source, strict=False)])), []
            ):
                yield parts
        finally:
            source.close()  # type: ignore[attr-defined]


def _reopen(folder: Path) -> set[str]:
    """The ids that have a prediction. Failed items are tried again."""
    rows = [row for row in read_journal(folder / "predictions.jsonl") if row["status"] != "failed"]
    write_jsonl(folder / "predictions.jsonl", rows)
    return {row["id"] for row in rows}


def _judge(folder: Path, benchmark: Benchmark) -> Json:
    saved = {row["id"]: row for row in read_journal(folder / "predictions.jsonl")}
    rows = [saved[item.id] for item in benchmark.items]
    verdicts = [benchmark.judge(item, from_row(row)) for item, row in zip(benchmark.items, rows, strict=True)]
    failures = [
        verdict.to_json() | {"question": item.question, "expected": item.expected, "output": row["text"]}
        for item, row, verdict in zip(benchmark.items, rows, verdicts, strict=True)
        if not verdict.strict
    ]
    write_jsonl(folder / "predictions.jsonl", rows)
    write_jsonl(folder / "verdicts.jsonl", (verdict.to_json() for verdict in verdicts))
    write_jsonl(folder / "failures.jsonl", failures)
    if failed := [row for row in rows if row["status"] == "failed"]:
        listed = ", ".join(row["id"] for row in failed[:10]) + (", …" if len(failed) > 10 else "")
        log.warning(
            "%d items failed to generate and count as wrong: %s. The first: %s", len(failed), listed, failed[0]["text"]
        )
    counts = {"categories": tally(verdicts)}
    if benchmark.split == "all" and benchmark.name != own.NAME:
        # Settings are chosen on the dev items, so the figure without them stands beside the whole.
        counts["test_part"] = tally([verdict for verdict in verdicts if bfcl.split_of(verdict.id) == "test"])
    return counts
