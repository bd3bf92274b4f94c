"""One evaluation: roll out what is not saved yet, write the verdicts, and add the record to the run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tooltune.config import EvalConfig
from tooltune.data_prep.pipeline import traces_at
from tooltune.envs import bfcl
from tooltune.envs.environment import single_step_tasks
from tooltune.envs.items import Benchmark
from tooltune.envs.journal import EpisodeJournal, PredictionJournal
from tooltune.envs.resumable import ResumableRollout
from tooltune.envs.rollout import Ending, Episode, Prompting
from tooltune.envs.task_sets import TaskSet
from tooltune.errors import RunError
from tooltune.evaluation.stats import tally
from tooltune.evaluation.verdicts import write_verdicts
from tooltune.formats.grammar import Constraint
from tooltune.generation.request import PolicySource, Sampling
from tooltune.generation.shots import Shots
from tooltune.ranks import Ranks
from tooltune.records import EvalRecord
from tooltune.runs import Claim, Run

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
        self._prompting = Prompting(
            Sampling(config.max_new_tokens),
            None if config.guided == "off" else Constraint(schema=config.guided == "schema"),
            Shots(self.examples, config.shots, config.shots_by == "similarity") if config.shots else None,
        )

    def score(
        self, run: Run, name: str, benchmark: Benchmark | TaskSet, source: PolicySource, snapshot: Snapshot
    ) -> EvalRecord:
        """Writes the evaluation into the run under this name, going on from any predictions that are there."""
        folder = run.eval_folder(name)
        with Claim() as claim:
            self._ranks.once(lambda: claim.take(run.path, f"eval-{name}", "It scores the same items, so wait for it."))
            episodes = self._roll_out(benchmark, source, folder, title=f"Scoring {name}")
            self._check_failures(episodes)
            record = self._record(name, benchmark, episodes, snapshot)
            self._ranks.once(lambda: write_verdicts(folder, benchmark, episodes))
            self._ranks.once(lambda: run.add_eval(record))
        return record

    def _roll_out(
        self, benchmark: Benchmark | TaskSet, source: PolicySource, folder: Path, title: str
    ) -> list[Episode]:
        config = self._config
        rollout = ResumableRollout(self._ranks, 1, 1, self._prompting, config.batch_size)
        if isinstance(benchmark, Benchmark):
            journal = PredictionJournal(folder / "predictions.jsonl")
            return rollout.run(source, single_step_tasks(benchmark), journal, title)
        rollout = replace(rollout, max_steps=benchmark.max_steps)
        if benchmark.is_own and config.attempts > 1:  # Greedy attempts would all be the same.
            sampling = Sampling(config.max_new_tokens, config.temperature, seed=0)
            rollout = replace(rollout, attempts=config.attempts, prompting=replace(self._prompting, sampling=sampling))
        return rollout.run(source, benchmark.tasks, EpisodeJournal(folder / "episodes.jsonl"), title)

    def _check_failures(self, episodes: Sequence[Episode]) -> None:
        failed = _not_generated(episodes)
        if failed and self._config.endpoint.url and len(failed) == len(episodes):
            raise RunError(
                f"Every request to {self._config.endpoint.url} failed, so there is no score. "
                f"Mend the cause and repeat the command. The first failure: {_reason(failed[0])}"
            )
        warn_of_breakdowns(episodes)

    def _record(
        self, name: str, benchmark: Benchmark | TaskSet, episodes: Sequence[Episode], snapshot: Snapshot
    ) -> EvalRecord:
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
            categories=tally(verdicts, attempts=1 + max(episode.attempt for episode in episodes)),
        )
        if snapshot.variant:
            record.variant = snapshot.variant
        if benchmark.split == "all":
            # Settings are chosen on the dev items, so the figure without them stands beside the whole.
            record.test_part = tally([verdict for verdict in verdicts if bfcl.split_of(verdict.id) == "test"])
        return record


def warn_of_breakdowns(episodes: Sequence[Episode]) -> None:
    """Of the episodes that count as wrong although the model did not get to finish them."""
    _warn_of(_not_generated(episodes), "failed to generate")
    _warn_of([each for each in episodes if each.verdict.error == "too long"], "outgrew the model's context")
    _warn_of([each for each in episodes if each.verdict.error == "tool failure"], "met tools that broke down")


def _not_generated(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.ending is Ending.FAILED and not episode.is_settled]


def _reason(episode: Episode) -> str:
    """An environment of several steps puts it in the verdict. A single step's is the text of its failed reply."""
    return episode.verdict.detail or "".join(reply.text for reply in episode.replies[-1:])


def _warn_of(episodes: Sequence[Episode], what: str) -> None:
    if not episodes:
        return
    ids = [episode.trace.id for episode in episodes]
    listed = ", ".join(ids if len(ids) <= 10 else [*ids[:10], "…"])
    log.warning("%d items %s and count as wrong: %s. The first: %s", len(ids), what, listed, _reason(episodes[0]))
