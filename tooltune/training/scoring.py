"""Scores a training run: on dev items after each epoch, and on the final split at the end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tooltune.config import EvalConfig
from tooltune.envs.environment import single_step_tasks
from tooltune.envs.items import Benchmark
from tooltune.envs.rollout import Prompting, rollout
from tooltune.envs.scorers import steps
from tooltune.envs.task_sets import TaskSet
from tooltune.errors import Stopped, UsageError, first_line
from tooltune.evaluation.engine import BASE_MODEL, Evaluator, Snapshot
from tooltune.evaluation.suite import Suite
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.cuda import shards_weights
from tooltune.inference.local import LocalSource
from tooltune.inference.models import LoadedModel
from tooltune.inference.request import Policy, PolicySource, Sampling
from tooltune.inference.sharded import ShardedSource
from tooltune.ranks import Ranks
from tooltune.reporting import tables
from tooltune.store.records import EpochPrefix, EvalRecord, Stage, TrainingFit, epoch_eval_name
from tooltune.trace import Trace
from tooltune.training.data.encode import FIT_STEPS
from tooltune.training.job import Job, release_memory


class _Stoppable:
    """A local model that looks for a signal before each forward pass, since one batch of replies can take minutes."""

    def __init__(self, source: LocalSource, ranks: Ranks) -> None:
        self._source = source
        self._ranks = ranks
        self.collective = source.collective

    @contextmanager
    def open(self) -> Iterator[Policy]:
        with self._source.open() as policy, self._source.loaded().model.register_forward_pre_hook(self._check):
            yield policy

    def _check(self, *_: object) -> None:
        if self._ranks.stop_requested() if self.collective else self._ranks.signalled:
            raise Stopped("Stopped while scoring.")


def policy_source(job: Job, model: LoadedModel | ModelSpec, batch_size: int | None) -> PolicySource:
    """The model in training or one on disk, in shards if the job shards its weights."""
    setup = job.setup
    if shards_weights():
        return _Stoppable(ShardedSource(model, batch_size, setup.device, setup.args.mixed_precision), job.ranks)
    return _Stoppable(LocalSource(model, batch_size, setup.device), job.ranks)


class RunScorer:
    """With `keeps_last`, no held-out data of the user's lasts the run, and so nothing can choose an earlier epoch."""

    def __init__(self, job: Job, suite: Suite, evaluator: Evaluator, config: EvalConfig, keeps_last: bool) -> None:
        self._job = job
        self._suite = suite
        self._evaluator = evaluator
        self._batch_size = config.batch_size
        self._sampling = Sampling(config.max_new_tokens, closes_thought=True)
        self.keeps_last = keeps_last

    def score_epoch(self, model: LoadedModel, epoch: int, update: int) -> EvalRecord | None:
        """Gives the scores that pick the best epoch: those of the user's own tasks or traces, if there are any."""
        until = self._job.run.record.held_out_until
        is_trained_on = until is not None and epoch > until
        benchmarks = [each for each in self._suite.benchmarks("dev") if not (each.is_own and is_trained_on)]
        if not benchmarks:
            return None
        source = policy_source(self._job, model, self._batch_size)
        snapshot = Snapshot(epoch, update)
        records = [
            self._score(epoch_eval_name(epoch, _prefix(benchmark)), benchmark, source, snapshot)
            for benchmark in benchmarks
        ]
        if self._job.ranks.main:
            epochs = [record for record in self._job.run.record.evals if record.stage is Stage.EPOCH]
            tables.show_scores([record for record in epochs if record.epoch in (0, epoch - 1, epoch)])
        return records[0]

    def score_fit(self, samples: Sequence[Trace]) -> None:
        """Tries the saved adapter on its own training steps, to tell too little training from too little data."""
        job = self._job
        if job.run.record.training_fit:
            return
        tasks = single_step_tasks(steps.benchmark(samples, FIT_STEPS))
        with policy_source(job, job.setup.spec(job.run.adapter), self._batch_size).open() as policy:
            right = [each.verdict.strict for each in rollout(policy, tasks, 1, 1, Prompting(self._sampling))]
        job.run.record.training_fit = TrainingFit(right=sum(right), steps=len(right))

    def score_final(self, split: str) -> None:
        """The base model and the best epoch on BFCL. From disk, so that the score is that of the adapter as saved."""
        run = self._job.run
        best = run.record.best
        assert best is not None
        sides = {
            "base": (self._job.setup.spec(), BASE_MODEL),
            "best": (self._job.setup.spec(run.adapter), Snapshot(best.epoch, best.update)),
        }
        records = []
        for benchmark in self._suite.benchmarks(split):
            if benchmark.is_own:  # They have no splits, so the epochs' scores are final.
                continue
            for side, (spec, snapshot) in sides.items():
                source = policy_source(self._job, spec, self._batch_size)
                try:
                    records.append(self._score(f"{_prefix(benchmark)}{split}-{side}", benchmark, source, snapshot))
                except UsageError as error:
                    raise UsageError(
                        f"The adapter is saved in {run.adapter}, but scoring failed: {first_line(error)}"
                    ) from error
                del source
                release_memory()
        if self._job.ranks.main:
            tables.show_scores(records)

    def _score(self, name: str, benchmark: Benchmark | TaskSet, source: PolicySource, snapshot: Snapshot) -> EvalRecord:
        record = self._evaluator.score(self._job.run, name, benchmark, source, snapshot)
        self._job.tracker.evaluation(record)
        return record


def _prefix(benchmark: Benchmark | TaskSet) -> EpochPrefix:
    if isinstance(benchmark, TaskSet):
        return "tasks-" if benchmark.is_own else "multi-turn-"
    return "own-" if benchmark.is_own else ""
