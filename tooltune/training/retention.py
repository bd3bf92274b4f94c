"""Guards what the starting model can do: warns before a run, replays within it, and checks after it."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tooltune.config import AUTO, Config, EvalConfig, TargetConfig
from tooltune.envs.environment import single_step_tasks
from tooltune.envs.items import Benchmark
from tooltune.envs.rollout import Episode, Prompting, rollout
from tooltune.envs.verdicts import read_verdicts
from tooltune.errors import UsageError, first_line
from tooltune.evaluation import retention
from tooltune.evaluation.engine import BASE_MODEL, Evaluator, Snapshot
from tooltune.evaluation.reply_cache import ReplyCache
from tooltune.formats.frames import has_own_form
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.pretrained import pinned
from tooltune.inference.request import PolicySource, Sampling
from tooltune.reporting import tables
from tooltune.store.records import BestEpoch, EvalRecord, Loss, Retention, Stage
from tooltune.trace import Trace
from tooltune.training import finalists, replay
from tooltune.training.data.datum import Example
from tooltune.training.data.encode import Encoding, encode_traces
from tooltune.training.job import Job, Setup, release_memory
from tooltune.training.scoring import policy_source

log = logging.getLogger(__name__)

# Data over fewer tools than this is too narrow to keep up general skill by itself.
_BROAD_DATA = 50
_NEW_TOKENS = 192
_EASY_TOKENS = 64
_MOST_DECODED = 500


@dataclass(frozen=True)
class Replayed:
    """`traces` are trained on like the user's own. `rounds` are for the KL term, and join every update."""

    traces: list[Example] = field(default_factory=list)
    rounds: list[Example] = field(default_factory=list)


def is_checked(config: EvalConfig) -> bool:
    return config.enabled if config.retention is None else config.retention


def may_call_tools(setup: Setup) -> bool:
    """What can be told of the starting model without asking it."""
    return has_own_form(setup.tokenizer) or bool(setup.start.card)


def replays_with_kl(config: Config, setup: Setup) -> bool:
    """KL can only hold a model to replies in a form that it already writes."""
    return config.data.replay == AUTO and _starting_model(setup).target == setup.target


def examples_to_decode(config: Config, own_traces: int) -> int:
    """For replay without KL."""
    if config.data.replay == AUTO:
        return min(own_traces, _MOST_DECODED)
    return replay.examples_wanted(own_traces, config.data.replay)


def warn_if_set_to_forget(config: Config, samples: Sequence[Trace]) -> None:
    """For a starting model that can call tools."""
    tools = {tool.name for trace in samples for tool in trace.tools}
    if config.method == "sft" and not config.data.replay and len(tools) < _BROAD_DATA:
        log.warning(
            "This run is set up to forget: the model already calls tools, and the data has only %d tools. It is "
            "likely to get worse at others, and to call when it should not. Pass data.replay=auto.",
            len(tools),
        )


class RetentionGuard:
    """Replay before training, and the retention check around it. `samples` are some of the training traces."""

    def __init__(self, job: Job, config: Config, samples: Sequence[Trace]) -> None:
        self._job = job
        self._config = config
        self._samples = samples
        self._is_checked = is_checked(config.eval)

    @cached_property
    def _benchmark(self) -> Benchmark:
        found = self._job.run.record.retention
        assert found is not None
        asked = self._config.eval
        return retention.benchmark(asked.bfcl_dir, self._samples, asked.retention_size, found.second_look)

    def before_training(self, own_traces: int, rounds: int, encoding: Encoding) -> Replayed:
        """Checks the starting model, and makes what is replayed. `data.replay=auto` makes so many `rounds`."""
        job = self._job
        config = self._config
        is_auto = config.data.replay == AUTO
        may_replay = may_call_tools(job.setup) if is_auto else config.data.replay
        if not self._is_checked and not may_replay:
            if has_own_form(job.setup.tokenizer):
                warn_if_set_to_forget(config, self._samples)
            return Replayed()
        spec = _starting_model(job.setup)
        source = self._source(spec)
        replayed = Replayed()
        if self._ability(spec, source).could_call_tools:
            warn_if_set_to_forget(config, self._samples)
            if self._is_checked:
                self._check("base", spec, source, BASE_MODEL)
            if replays_with_kl(config, job.setup):
                replayed = Replayed(
                    [], job.ranks.once(lambda: replay.known_replay(job, self._samples, rounds, encoding))
                )
            elif config.data.replay:
                replayed = self._decoded(source, examples_to_decode(config, own_traces), encoding)
        elif config.data.replay and not is_auto:
            log.warning("The starting model cannot call tools yet, so data.replay has nothing to keep, and adds none.")
        del source
        release_memory()
        return replayed

    def _decoded(self, source: PolicySource, wanted: int, encoding: Encoding) -> Replayed:
        job = self._job
        traces = replay.replay_traces(job, source, self._samples, wanted, self._asking(replay.NEW_TOKENS))
        examples = job.ranks.once(lambda: list(filter(None, encode_traces(traces, encoding)))) if traces else []
        job.run.record.replayed = len(examples)
        return Replayed(examples)

    def after_training(self) -> None:
        """Checks the best epoch as it was saved. If that has a clear loss and a runner-up has none, keeps that one."""
        ranks = self._job.ranks
        run = self._job.run
        found = run.record.retention
        if not (found and found.could_call_tools and run.record.best):
            return
        if self._is_checked and not found.passed_over:
            found.losses = self._losses(found, "best", run.adapter, run.record.best)
            if found.losses and (unharmed := self._unharmed_runner_up(found)):
                found.passed_over, run.record.best, found.losses = run.record.best, unharmed, ()
                ranks.once(run.save)
            if ranks.main and found.losses is not None:
                tables.show_scores([record for record in run.record.evals if record.benchmark == retention.NAME])
        if found.finalists:
            ranks.once(lambda: finalists.settle(run))
            found.finalists = ()

    def _unharmed_runner_up(self, found: Retention) -> BestEpoch | None:
        """An epoch that is no better at the job than the starting model is not worth keeping."""
        run = self._job.run
        untuned = next((each.score for each in run.record.evals if each.stage is Stage.EPOCH and each.epoch == 0), 0)
        for each in (found.finalists or ())[1:]:
            gains = (each.score or 0) > untuned
            if gains and self._losses(found, f"epoch-{each.epoch}", finalists.folder_of(run, each), each) == ():
                return each
        return None

    def _losses(self, found: Retention, side: str, adapter: Path, epoch: BestEpoch) -> tuple[Loss, ...] | None:
        """None if either model could not be checked."""
        job = self._job
        spec = job.setup.spec(adapter)
        if not self._check(side, spec, self._source(spec), Snapshot(epoch.epoch, epoch.update)):
            return None
        release_memory()
        both = job.ranks.once(lambda: [read_verdicts(job.run.eval_folder(_name(each))) for each in ("base", side)])
        if not all(both):
            return None
        scored = Counter(item.category for item in self._benchmark.items)
        # A category with fewer items than were asked for has no more.
        samples = {name for name, size in scored.items() if size == self._config.eval.retention_size}
        if doubtful := [each for each in retention.in_doubt(*both) if each in samples - set(found.second_look)]:
            return self._losses(found, side, adapter, epoch) if self._widen(found, doubtful) else None
        return retention.clear_losses(*both)

    def _widen(self, found: Retention, categories: Sequence[str]) -> bool:
        """Adds the rest of these categories to the check. False if the starting model cannot be scored on them."""
        log.info("The retention check takes a second look at %s, with all the dev items.", " and ".join(categories))
        found.second_look += tuple(categories)
        self._job.ranks.once(self._job.run.save)
        del self._benchmark
        start = _starting_model(self._job.setup)
        record = self._check("base", start, self._source(start), BASE_MODEL)
        release_memory()
        return record is not None

    def _source(self, spec: ModelSpec) -> PolicySource:
        return policy_source(self._job, spec, self._config.eval.batch_size)

    def _ability(self, spec: ModelSpec, source: PolicySource) -> Retention:
        """Found once, and kept in the run's record."""
        record = self._job.run.record
        if record.retention is None:
            knows_the_format = bool(spec.card) or spec.target.name == "native"  # Any other model may ramble on.
            sampling = Sampling(self._config.eval.max_new_tokens if knows_the_format else _EASY_TOKENS)
            with source.open() as policy:
                episodes = list(rollout(policy, single_step_tasks(retention.easy_calls()), 1, 1, Prompting(sampling)))
            record.retention = self._job.ranks.once(lambda: _ability_shown(episodes))
            if self._is_checked and record.retention.could_call_tools:
                record.retention.finalists = ()
            self._job.ranks.once(self._job.run.save)
        return record.retention

    def _asking(self, new_tokens: int) -> EvalConfig:
        """Unguided and with no examples, whatever the run's other scores use."""
        found = self._job.run.record.retention
        if found and found.thinks:
            new_tokens = max(new_tokens, self._config.eval.max_new_tokens)
        return EvalConfig(max_new_tokens=new_tokens, batch_size=self._config.eval.batch_size)

    def _check(self, side: str, spec: ModelSpec, source: PolicySource, snapshot: Snapshot) -> EvalRecord | None:
        """None if it cannot be done, which must not cost the training.

        Replies are cached, since every job of a sweep starts from one model, and so may a later run from this one.
        """
        job = self._job
        predictions = job.run.eval_folder(_name(side)) / "predictions.jsonl"
        try:
            benchmark = job.ranks.each(lambda: self._benchmark)
            asking = self._asking(_NEW_TOKENS)
            facts = [asking.max_new_tokens, job.setup.device.type]
            cache = job.ranks.once(lambda: ReplyCache(replace(spec, model=pinned(spec.model)), facts, benchmark))
            job.ranks.once(lambda: cache.fill(predictions))
            record = Evaluator(asking, job.ranks).score(job.run, _name(side), benchmark, source, snapshot)
            job.ranks.once(lambda: cache.keep(predictions))
        except UsageError as error:
            log.warning("The retention check failed: %s", first_line(error))
            return None
        job.tracker.evaluation(record)
        return record


def _ability_shown(easy_calls: Sequence[Episode]) -> Retention:
    right = [episode for episode in easy_calls if episode.verdict.strict]
    found = Retention(could_call_tools=2 * len(right) >= len(easy_calls))
    if any(episode.replies[0].thought for episode in right):
        found.thinks = True
    return found


def _name(side: str) -> str:
    return f"retention-{side}"


def _starting_model(setup: Setup) -> ModelSpec:
    """A base model is asked in its own form of call, if it has one: that is what its user stands to lose."""
    spec = setup.spec()
    if spec.card or spec.adapter or setup.target.name == "native" or not has_own_form(setup.tokenizer):
        return spec
    return replace(spec, target=TargetConfig("native"))
