"""One evaluation: roll out what is not saved yet, write the verdicts, and add the record to the run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tooltune.config import EvalConfig
from tooltune.data_prep.pipeline import traces_at
from tooltune.errors import RunError
from tooltune.files import write_jsonl
from tooltune.formats.grammar import Constraint
from tooltune.generation.request import PolicySource, Sampling
from tooltune.generation.shots import Shots
from tooltune.ranks import Ranks
from tooltune.records import EvalRecord
from tooltune.rollouts.environments import single_step_tasks
from tooltune.rollouts.journal import PredictionJournal
from tooltune.rollouts.loop import Ending, Episode, Prompting
from tooltune.rollouts.resumable import ResumableRollout
from tooltune.runs import Claim, Run
from tooltune.scoring import bfcl
from tooltune.scoring.items import Benchmark
from tooltune.scoring.stats import tally

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """Where in its training the scored model stands. `variant` names it if the epoch would not."""

    epoch: int | None
    update: int | None
    variant: str | None = None


BASE_MODEL = Snapshot(epoch=0, update=0)


class Evaluator:
    """Scores any policy on any benchmark, with the guidance and the few-shot examples that `config` asks for."""

    def __init__(self, config: EvalConfig, ranks: Ranks) -> None:
        self._config = config
        self._ranks = ranks
        self.examples = traces_at(config.shots_path, redact=True) if config.shots else []
        prompting = Prompting(
            Sampling(config.max_new_tokens),
            None if config.guided == "off" else Constraint(schema=config.guided == "schema"),
            Shots(self.examples, config.shots, config.shots_by == "similarity") if config.shots else None,
        )
        self._rollout = ResumableRollout(
            ranks, attempts=1, max_steps=1, prompting=prompting, batch_size=config.batch_size
        )

    def score(self, run: Run, name: str, benchmark: Benchmark, source: PolicySource, snapshot: Snapshot) -> EvalRecord:
        """Writes the evaluation into the run under this name, going on from any predictions that are there."""
        folder = run.eval_folder(name)
        journal = PredictionJournal(folder / "predictions.jsonl")
        with Claim() as claim:
            self._ranks.once(lambda: claim.take(run.path, f"eval-{name}", "It scores the same items, so wait for it."))
            episodes = self._rollout.run(source, single_step_tasks(benchmark), journal, title=f"Scoring {name}")
            self._check_failures(episodes)
            record = self._record(name, benchmark, episodes, snapshot)
            self._ranks.once(lambda: _write_verdicts(folder, benchmark, episodes))
            self._ranks.once(lambda: run.add_eval(record))
        return record

    def _check_failures(self, episodes: Sequence[Episode]) -> None:
        failed = [episode for episode in episodes if episode.ending is Ending.FAILED]
        if not failed:
            return
        reason = failed[0].replies[-1].text
        if self._config.endpoint.url and len(failed) == len(episodes):
            raise RunError(
                f"Every request to {self._config.endpoint.url} failed, so there is no score. "
                f"Mend the cause and repeat the command. The first failure: {reason}"
            )
        ids = [episode.trace.id for episode in failed]
        listed = ", ".join(ids if len(ids) <= 10 else [*ids[:10], "…"])
        log.warning("%d items failed to generate and count as wrong: %s. The first: %s", len(failed), listed, reason)

    def _record(self, name: str, benchmark: Benchmark, episodes: Sequence[Episode], snapshot: Snapshot) -> EvalRecord:
        verdicts = [episode.verdict for episode in episodes]
        record = EvalRecord(
            name=name,
            epoch=snapshot.epoch,
            update=snapshot.update,
            benchmark=benchmark.name,
            split=benchmark.split,
            sampled=benchmark.sampled,
            guided=self._config.guided,
            shots=self._config.shots,
            categories=tally(verdicts),
        )
        if snapshot.variant:
            record.variant = snapshot.variant
        if benchmark.split == "all":
            # Settings are chosen on the dev items, so the figure without them stands beside the whole.
            record.test_part = tally([verdict for verdict in verdicts if bfcl.split_of(verdict.id) == "test"])
        return record


def _write_verdicts(folder: Path, benchmark: Benchmark, episodes: Sequence[Episode]) -> None:
    failures = []
    for item, episode in zip(benchmark.items, episodes, strict=True):
        if not episode.verdict.strict:
            context = {"question": item.question, "expected": item.expected, "output": episode.replies[-1].text}
            failures.append(episode.verdict.to_json() | context)
    write_jsonl(folder / "verdicts.jsonl", (episode.verdict.to_json() for episode in episodes))
    write_jsonl(folder / "failures.jsonl", failures)
