"""Trains LoRA on token sequences inside a run folder. `train` and `toolformer` both end here."""

import gc
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tooltune.config import Config
from tooltune.formats.base import Format
from tooltune.generation import adapters, models
from tooltune.generation.adapters import ModelSpec
from tooltune.generation.models import LoadedModel
from tooltune.generation.pretrained import pinned
from tooltune.ranks import Ranks
from tooltune.reporting.tracker import Tracker
from tooltune.runs import Run
from tooltune.training import options
from tooltune.training.examples import Encoded
from tooltune.training.hook import EpochHook
from tooltune.training.lora import lora_model
from tooltune.training.trainer import TreeTrainer, checkpoints

log = logging.getLogger(__name__)


@dataclass
class Job:
    config: Config
    ranks: Ranks
    run: Run
    tracker: Tracker
    tokenizer: Any
    fmt: Format

    def load(self, adapter: Path | None) -> LoadedModel:
        """The base model, or a saved adapter, afresh from disk."""
        subject = ModelSpec(self.config.model, self.config.target)
        if adapter:
            subject = replace(
                adapters.find(str(adapter), subject.model, subject.target, any_kind=True), model=subject.model
            )
        return models.load(subject, options.device_for(self.config.trainer))


def fit(
    job: Job,
    dataset: Sequence[Encoded],
    score: Callable[[Callable[[], LoadedModel], int, int], float] | None,
    **card: object,
) -> None:
    """Goes on from the run's newest checkpoint, if it has one. Leaves the best epoch in `adapter/`."""
    config, run, ranks = job.config, job.run, job.ranks
    loaded = LoadedModel(ranks.each(lambda: lora_model(config, job.tokenizer, job.fmt)), job.tokenizer, job.fmt)
    args = options.sft_config(config)
    args.output_dir = str(run.path / "checkpoints")
    trainer = TreeTrainer(
        loaded.model, args, job.tokenizer, dataset, config.sharing, ranks, options.checkpointing_choice(config.trainer)
    )

    def describe(folder: Path, epoch: int, step: int) -> None:
        job.tokenizer.chat_template = job.fmt.chat_template
        job.tokenizer.save_pretrained(folder)
        adapters.write_card(
            folder, pinned(config.model), config.target, job.fmt, stops=loaded.stops, epoch=epoch, step=step, **card
        )

    def score_epoch(epoch: int, step: int) -> float:
        assert score is not None
        if not trainer.is_fsdp_enabled:
            return score(lambda: loaded, epoch, step)
        # Sharded ranks cannot generate at their own pace, so each loads a whole copy.
        hook.save_adapter(copy := run.path / ".scored", epoch, step)
        try:
            return score(lambda: job.load(copy), epoch, step)
        finally:
            ranks.once(lambda: shutil.rmtree(copy))

    hook = EpochHook(trainer, run, job.tracker, score_epoch if score else None, describe)
    trainer.add_callback(hook)
    newest = ranks.once(lambda: checkpoints(run.path / "checkpoints")[-1:])
    try:
        trainer.train(resume_from_checkpoint=str(newest[0]) if newest else None)
    finally:
        trainer.accelerator.free_memory()
    if speed := trainer.throughput():
        log.info(
            "Sharing factor %(sharing_factor).2f: %(effective_tokens_per_second).0f effective and "
            "%(computed_tokens_per_second).0f computed tokens a second.",
            speed,
        )


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
