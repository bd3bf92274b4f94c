"""One evaluation: roll out what is not saved yet, write the verdicts, and add the record to the run."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tooltune.config import EvalConfig, TargetConfig
from tooltune.data_prep.pipeline import traces_at
from tooltune.envs import bfcl
from tooltune.envs.environment import USER, single_step_tasks
from tooltune.envs.items import Benchmark
from tooltune.envs.journal import PredictionJournal
from tooltune.envs.predictions import older_rows_format
from tooltune.envs.resumable import ResumableRollout
from tooltune.envs.rollout import Episode, Prompting
from tooltune.envs.task_sets import TaskSet
from tooltune.errors import UsageError
from tooltune.evaluation.breakdowns import LOCAL_TOLERANCE, REMOTE_TOLERANCE, check_breakdowns
from tooltune.evaluation.judging import Judge
from tooltune.evaluation.seen import seen_ids, trained_requests
from tooltune.evaluation.stats import tally
from tooltune.evaluation.verdicts import write_verdicts
from tooltune.formats.base import Format
from tooltune.formats.grammar import Constraint
from tooltune.inference.request import PolicySource, Sampling
from tooltune.inference.shots import Shots
from tooltune.ranks import Ranks
from tooltune.store.records import Counts, EvalRecord
from tooltune.store.runs import Claim, Run, read_settings

log = logging.getLogger(__name__)

_EPISODES = "episodes.jsonl"


@dataclass(frozen=True)
class Snapshot:
    """Where in its training the scored model stands. `variant` names it if the epoch would not."""

    epoch: int | None
    update: int | None
    variant: str | None = None


BASE_MODEL = Snapshot(epoch=0, update=0)


class Evaluator:
    """Scores any policy on any benchmark, with the guidance, examples, user and judge that `config` asks for.

    `trained_in` is the run or adapter that is scored, if that is not the run that gets the results.
    """

    def __init__(self, config: EvalConfig, ranks: Ranks, trained_in: str | None = None) -> None:
        self._config = config
        self._ranks = ranks
        self._trained_in = trained_in
        self._trained: frozenset[str] | None = None
        self._judge = Judge(config) if config.judge else None
        self.examples = traces_at(config.shots_path) if config.shots else []
        self._prompting = Prompting(
            Sampling(config.max_new_tokens, closes_thought=True),
            None if config.guided == "off" else Constraint(schema=config.guided == "schema"),
            Shots(self.examples, config.shots, config.shots_by == "similarity") if config.shots else None,
        )

    def score(
        self, run: Run, name: str, benchmark: Benchmark | TaskSet, source: PolicySource, snapshot: Snapshot
    ) -> EvalRecord:
        """Writes the evaluation into the run under this name, going on from any predictions that are there."""
        ranks = self._ranks
        folder = run.eval_folder(name)
        judge = self._judge if isinstance(benchmark, TaskSet) and benchmark.is_own else None
        with Claim() as claim:
            ranks.once(lambda: claim.take(run.path, f"eval-{name}", "It scores the same items, so wait for it."))
            if judge:
                claim.callback(judge.release)
            subjects = ranks.once(lambda: judge.trusted_on(folder.parent)) if judge else []
            if isinstance(benchmark, Benchmark):
                episodes = self._ask_steps(benchmark, source, run, name)
            else:
                episodes = self._play_tasks(benchmark, source, folder)
            is_remote = self._config.endpoint.url or (judge and self._config.user == "simulated")
            check_breakdowns(episodes, REMOTE_TOLERANCE if is_remote else LOCAL_TOLERANCE)
            if judge and isinstance(benchmark, TaskSet):
                episodes = ranks.once(lambda: judge.judged(episodes, subjects, folder.parent))
                ranks.once(lambda: benchmark.journal(folder / _EPISODES).rewrite(episodes))
            record = self._record(name, benchmark, episodes, snapshot)
            if judge:
                record.judge, record.judged, record.user = judge.name, tuple(subjects), self._config.user
            if benchmark.is_own:
                self._count_seen(record, run, benchmark, episodes)
            ranks.once(lambda: write_verdicts(folder, benchmark, episodes))
            ranks.once(lambda: run.add_eval(record))
        return record

    def _ask_steps(self, benchmark: Benchmark, source: PolicySource, run: Run, name: str) -> list[Episode]:
        journal = PredictionJournal(run.eval_folder(name) / "predictions.jsonl", older_rows_of(run))
        rollout = ResumableRollout(self._ranks, 1, 1, self._prompting, self._config.batch_size)
        return rollout.run(source, single_step_tasks(benchmark), journal, f"Scoring {name}")

    def _play_tasks(self, tasks: TaskSet, source: PolicySource, folder: Path) -> list[Episode]:
        config = self._config
        rollout = ResumableRollout(
            self._ranks, 1, tasks.max_steps, self._prompting, config.batch_size, tasks.takes_turns
        )
        if tasks.is_own and config.attempts > 1:  # Greedy attempts would all be the same.
            sampling = Sampling(config.max_new_tokens, config.temperature, seed=0, closes_thought=True)
            rollout = replace(rollout, attempts=config.attempts, prompting=replace(self._prompting, sampling=sampling))
        if tasks.access and tasks.access.is_opaque:
            self._ranks.once(lambda: _start_afresh(folder))
        with ExitStack() as stack:
            if self._judge and config.user == "simulated" and tasks.is_own:
                if source.collective:
                    raise UsageError("Under FSDP the user cannot be simulated. Pass eval.user=simulated to `eval`.")
                user = stack.enter_context(self._judge.replies(folder, f"user-{self._ranks.rank}"))
                rollout = replace(rollout, others={USER: user})
            return rollout.run(source, tasks.tasks, tasks.journal(folder / _EPISODES), f"Scoring {folder.name}")

    def _record(
        self, name: str, benchmark: Benchmark | TaskSet, episodes: Sequence[Episode], snapshot: Snapshot
    ) -> EvalRecord:
        record = EvalRecord(
            name=name,
            epoch=snapshot.epoch,
            update=snapshot.update,
            benchmark=benchmark.name,
            split=benchmark.split,
            sampled=benchmark.sampled,
            guided=self._config.guided,
            shots=self._config.shots,
            categories=tally_episodes(episodes),
        )
        if snapshot.variant:
            record.variant = snapshot.variant
        if self._config.prompt != "tooltune" and not benchmark.is_own:
            record.prompt = self._config.prompt
        if benchmark.split == "all":
            # Settings are chosen on the dev items, so the figure without them stands beside the whole.
            record.test_part = tally([each.verdict for each in episodes if bfcl.split_of(each.verdict.id) == "test"])
        return record

    def _count_seen(
        self, record: EvalRecord, run: Run, benchmark: Benchmark | TaskSet, episodes: Sequence[Episode]
    ) -> None:
        if self._trained is None:
            self._trained = self._ranks.once(lambda: trained_requests(self._trained_in or run.path))
        if ids := seen_ids(benchmark, self._trained):
            (record.seen,) = tally_episodes([each for each in episodes if each.trace.id in ids]).values()
            if unseen := [each for each in episodes if each.trace.id not in ids]:
                (record.unseen,) = tally_episodes(unseen).values()


def tally_episodes(episodes: Sequence[Episode]) -> dict[str, Counts]:
    return tally([episode.verdict for episode in episodes], attempts=1 + max(episode.attempt for episode in episodes))


def older_rows_of(run: Run) -> Format:
    """The format that reads the predictions which the first releases stored in this run."""
    target = run.record.subject.target if run.record.subject else read_settings(run.path).get("target", {})
    return older_rows_format(run.record.target_name, target.get("trigger", TargetConfig.trigger))


def _start_afresh(folder: Path) -> None:
    """A server whose code cannot be seen may have changed since an evaluation that was finished."""
    if (folder / "verdicts.jsonl").exists():
        log.info("The tools' server may have changed since %s was scored, so its tasks are played again.", folder.name)
        with suppress(FileNotFoundError):
            (folder / _EPISODES).replace(folder / "episodes.before.jsonl")
        (folder / "verdicts.jsonl").unlink()
