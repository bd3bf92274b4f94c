"""A training job: what is checked before it starts, and what is kept up to date while it runs."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from trl import SFTConfig

from tooltune.config import Config, KlConfig, ModelConfig, SharingConfig, TargetConfig, ToolformerRun
from tooltune.errors import RunError, Stopped, UsageError, is_disk_full
from tooltune.formats.base import Format
from tooltune.inference import adapters
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.pretrained import pinned
from tooltune.inference.tokenizers import load_format
from tooltune.ranks import Ranks
from tooltune.reporting import html
from tooltune.reporting.tracker import Tracker, tracking
from tooltune.store.records import StartingModel
from tooltune.store.runs import Claim, Run
from tooltune.trace import Json
from tooltune.training import precision, resume
from tooltune.training.args import TrainerArgs, device_for, lora_config, trainer_args
from tooltune.training.start import find_start, lineage


@dataclass(frozen=True)
class Setup:
    """What is to be trained, and how. No weights are loaded yet."""

    start: ModelSpec
    # With `model.adapter`, the adapters that came before, for the card.
    lineage: list[Json]
    method: str
    lora: dict[str, Any]
    trainer: Mapping[str, Any]
    sharing: SharingConfig
    kl: KlConfig
    trainer_args: TrainerArgs
    tokenizer: PreTrainedTokenizerBase
    fmt: Format

    @property
    def args(self) -> SFTConfig:
        return self.trainer_args.trl

    @property
    def model(self) -> ModelConfig:
        return self.start.model

    @property
    def target(self) -> TargetConfig:
        return replace(self.start.target, name=self.fmt.name)  # `auto` is settled by now.

    @property
    def device(self) -> torch.device:
        return device_for(self.trainer)

    @property
    def starting_model(self) -> StartingModel:
        model = StartingModel(name=self.model.name, revision=pinned(self.model).revision)
        if self.lineage:
            model.adapter = self.lineage[-1]["sha256"]
        return model

    def spec(self, adapter: Path | None = None) -> ModelSpec:
        """The starting model, or an adapter of this job, to load afresh from disk."""
        if adapter is None:
            return replace(self.start, target=self.target)
        return replace(adapters.find(str(adapter), self.model, self.target, any_kind=True), model=self.model)


@dataclass(frozen=True)
class Job:
    """A setup at work in its run folder."""

    setup: Setup
    ranks: Ranks
    run: Run
    tracker: Tracker


def check_setup(config: Config, ranks: Ranks, claim: Claim) -> Setup:
    """Refuses all that can be refused before data or weights are read."""
    ranks.once(lambda: resume.check_folder(config, claim))
    if config.eval.endpoint.url:
        raise UsageError("Training scores the model in its own process. Use eval.endpoint with `tooltune eval`.")
    edition = ranks.once(lambda: adapters.edition_in(config.resume))
    start = ranks.each(lambda: find_start(config, edition))
    if not isinstance(config, ToolformerRun):  # Its filter turns on small differences between losses.
        start = replace(start, model=ranks.once(lambda: precision.for_training(start.model, config)))
    args = ranks.each(lambda: trainer_args(replace(config, model=start.model)))
    lora_config(config.lora, start.model)
    tokenizer, fmt = ranks.each(lambda: load_format(start))
    source = config.model.adapter
    earlier = ranks.once(lambda: lineage(source, start)) if source else []
    return Setup(
        start, earlier, config.method, config.lora, config.trainer, config.sharing, config.kl, args, tokenizer, fmt
    )


@contextmanager
def running(command: str, config: Config, setup: Setup, ranks: Ranks, run: Run) -> Iterator[Job]:
    """However the block ends, the run's status, its report and the tracker are brought up to date."""
    go_on = f"tooltune {command} resume={run.path}"
    try:
        with ExitStack() as stack:
            if ranks.main:
                stack.callback(html.write, [run], run.path / "report.html")
                stack.enter_context(run.keeping_status())
            stack.callback(_record_score, run)
            tracker = stack.enter_context(tracking(config.tracker, asdict(config), run, ranks.main))
            with ranks.catching_signals():
                yield Job(setup, ranks, run, tracker)
            tracker.adapter(run.adapter)
    except Stopped as stop:
        raise Stopped(f"{stop} Go on with: {go_on}") from None
    except Exception as error:
        if not is_disk_full(error, run.path):
            raise
        raise RunError(f"The disk is full. Free some space, then go on with: {go_on}") from error


def _record_score(run: Run) -> None:
    run.record.score = run.record.best.score if run.record.best else None


def release_memory() -> None:
    """Frees what a model that is no longer used still holds, before the next one is loaded."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
