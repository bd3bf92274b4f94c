"""Scores a training run: on dev items after each epoch, and on the final split at the end."""

from collections.abc import Iterator
from contextlib import contextmanager

from tooltune.envs.items import Benchmark
from tooltune.envs.task_sets import TaskSet
from tooltune.errors import Stopped, UsageError, first_line
from tooltune.evaluation.engine import BASE_MODEL, Evaluator, Snapshot
from tooltune.evaluation.suite import Suite
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.cuda import shards_weights
from tooltune.inference.local import LocalSource
from tooltune.inference.models import LoadedModel
from tooltune.inference.request import Policy, PolicySource
from tooltune.inference.sharded import ShardedSource
from tooltune.ranks import Ranks
from tooltune.reporting import tables
from tooltune.store.records import EpochPrefix, EvalRecord, Stage, epoch_eval_name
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


def policy_source(job: Job, model: LoadedModel | ModelSpec, batch_size: int) -> PolicySource:
    """The model in training or one on disk, in shards if the job shards its weights."""
    setup = job.setup
    if shards_weights() and job.ranks.size > 1:
        return _Stoppable(ShardedSource(model, batch_size, setup.device, setup.args.mixed_precision), job.ranks)
    return _Stoppable(LocalSource(model, batch_size, setup.device), job.ranks)


class RunScorer:
    def __init__(self, job: Job, suite: Suite, evaluator: Evaluator, batch_size: int) -> None:
        self._job = job
        self._suite = suite
        self._evaluator = evaluator
        self._batch_size = batch_size

    def score_epoch(self, model: LoadedModel, epoch: int, update: int) -> float:
        """Gives the figure that picks the best epoch: that of the user's own tasks or traces, if there are any."""
        source = policy_source(self._job, model, self._batch_size)
        snapshot = Snapshot(epoch, update)
        records = [
            self._score(epoch_eval_name(epoch, _prefix(benchmark)), benchmark, source, snapshot)
            for benchmark in self._suite.benchmarks("dev")
        ]
        if self._job.ranks.main:
            epochs = [record for record in self._job.run.record.evals if record.stage is Stage.EPOCH]
            tables.show_scores([record for record in epochs if record.epoch in (0, epoch - 1, epoch)])
        return records[0].score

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
