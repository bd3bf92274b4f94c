"""Trains LoRA on token sequences inside a run folder. `train` and `toolformer` both end here."""

import gc
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import set_seed

from tooltune.config import Config, ModelConfig
from tooltune.formats.base import Format
from tooltune.generation import adapters, models
from tooltune.generation.adapters import Subject
from tooltune.generation.models import Loaded
from tooltune.ranks import Ranks
from tooltune.reporting.tracker import Tracker
from tooltune.runs import Run
from tooltune.training import options
from tooltune.training.examples import Encoded
from tooltune.training.hook import EpochHook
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

    def load(self, adapter: Path | None) -> Loaded:
        """The base model, or a saved adapter, afresh from disk."""
        subject = Subject(self.config.model, self.config.target)
        if adapter:
            subject = replace(
                adapters.find(str(adapter), subject.model, subject.target, any_kind=True), model=subject.model
            )
        return models.load(subject, options.device_for(self.config))


def pinned(model: ModelConfig) -> ModelConfig:
    """With the exact revision or the absolute path, so that the adapter finds the same base model later."""
    if (folder := Path(model.name).expanduser()).is_dir():
        return replace(model, name=str(folder.resolve()))
    cached = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    return replace(model, revision=Path(cached).parent.name) if isinstance(cached, str) else model


def _token_rows(model: Any, job: Job) -> dict[str, list[int]] | None:
    """LoRA cannot teach a token whose rows were never trained: an added trigger, or a base model's end of turn."""
    tokenizer, frame = job.tokenizer, job.fmt.frame
    tokens = [job.fmt.trigger] if job.fmt.trigger in frame.control else []
    if tokenizer.convert_tokens_to_ids(frame.end) not in [tokenizer.eos_token_id, *models.own_stops(model)]:
        tokens += [token for token in frame.control if token == frame.end or token in frame.template]
    if not tokens:
        return None
    log.warning(
        "The rows of %s are trained too. vLLM cannot load such an adapter; use `export --merge`.", ", ".join(tokens)
    )
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [inputs] if inputs.weight is outputs.weight else [inputs, outputs]
    ids = sorted(set(tokenizer.convert_tokens_to_ids(tokens)))
    return {name: ids for name, module in model.named_modules() if any(module is layer for layer in layers)}


def _lora_model(job: Job) -> Any:
    config = job.config
    model = models.load_base(config.model, job.tokenizer, options.device_for(config))
    lora = options.lora_config(replace(config, model=pinned(config.model)))
    lora.trainable_token_indices = lora.trainable_token_indices or _token_rows(model, job)
    set_seed(config.seed)
    model = options.with_lora(model, lora, config)
    lora.base_model_name_or_path = pinned(config.model).name
    return model


def fit(
    job: Job,
    dataset: Sequence[Encoded],
    score: Callable[[Callable[[], Loaded], int, int], float] | None,
    **card: object,
) -> None:
    """Goes on from the run's newest checkpoint, if it has one. Leaves the best epoch in `adapter/`."""
    config, run, ranks = job.config, job.run, job.ranks
    loaded = Loaded(ranks.each(lambda: _lora_model(job)), job.tokenizer, job.fmt)
    args = options.sft_config(config)
    args.output_dir = str(run.path / "checkpoints")
    trainer = TreeTrainer(
        loaded.model, args, job.tokenizer, dataset, config.sharing, ranks, options.checkpointing_choice(config)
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
