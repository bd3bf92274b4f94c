"""Guards what the starting model can do: warns before a run, replays within it, and checks after it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tooltune.config import Config, EvalConfig, TargetConfig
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
from tooltune.store.records import EvalRecord, Retention
from tooltune.trace import Trace
from tooltune.training import replay
from tooltune.training.job import Job, Setup, release_memory
from tooltune.training.scoring import policy_source

log = logging.getLogger(__name__)

# Data over fewer tools than this is too narrow to keep up general skill by itself.
_BROAD_DATA = 50
_NEW_TOKENS = 192
_EASY_TOKENS = 64


def warn_if_set_to_forget(config: Config, samples: Sequence[Trace]) -> None:
    """For a starting model that can call tools."""
    tools = {tool.name for trace in samples for tool in trace.tools}
    if config.method == "sft" and not config.data.replay and len(tools) < _BROAD_DATA:
        log.warning(
            "This run is set up to forget: the model already calls tools, and the data has only %d tools. It is "
            "likely to get worse at others, and to call when it should not. Pass data.replay=0.5 and a lower "
            "trainer.learning_rate, as the own-tools recipe does.",
            len(tools),
        )


class Guard:
    """`samples` are some of the traces that are trained on."""

    def __init__(self, job: Job, config: Config, samples: Sequence[Trace]) -> None:
        self._job = job
        self._config = config
        self._samples = samples
        self._is_checked = config.eval.enabled if config.eval.retention is None else config.eval.retention

    @cached_property
    def _benchmark(self) -> Benchmark:
        return retention.benchmark(self._config.eval.bfcl_dir, self._samples)

    def before_training(self, own_traces: int) -> list[Trace]:
        """Gives the traces to replay."""
        job = self._job
        config = self._config
        if not self._is_checked and not config.data.replay:
            if has_own_form(job.setup.tokenizer):
                warn_if_set_to_forget(config, self._samples)
            return []
        spec = _starting_model(job.setup)
        source = self._source(spec)
        replayed = []
        if self._ability(spec, source).could_call_tools:
            warn_if_set_to_forget(config, self._samples)
            if self._is_checked:
                self._check("base", spec, source, BASE_MODEL)
            if config.data.replay:
                wanted = replay.examples_wanted(own_traces, config.data.replay)
                asking = self._asking(replay.NEW_TOKENS)
                replayed = replay.replay_traces(job, source, self._samples, wanted, asking)
        elif config.data.replay:
            log.warning("The starting model cannot call tools yet, so data.replay has nothing to keep, and adds none.")
        del source
        release_memory()
        return replayed

    def after_training(self) -> None:
        """Checks the best epoch as it was saved, and puts what it lost into the run's record."""
        run = self._job.run
        found = run.record.retention
        if not (self._is_checked and found and found.could_call_tools and run.record.best):
            return
        snapshot = Snapshot(run.record.best.epoch, run.record.best.update)
        spec = self._job.setup.spec(run.adapter)
        if not self._check("best", spec, self._source(spec), snapshot):
            return
        release_memory()
        sides = self._job.ranks.once(lambda: [read_verdicts(run.eval_folder(_name(side))) for side in ("base", "best")])
        if all(sides):
            found.losses = retention.clear_losses(*sides)
        if self._job.ranks.main:
            tables.show_scores([record for record in run.record.evals if record.benchmark == retention.NAME])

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
