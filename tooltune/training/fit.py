"""Trains LoRA on token sequences inside a run folder. `train` and `toolformer` both end here."""

import logging
from collections.abc import Sequence

from tooltune.generation.models import LoadedModel
from tooltune.trace import Json
from tooltune.training import options
from tooltune.training.examples import Encoded
from tooltune.training.hook import EpochHook
from tooltune.training.job import Job
from tooltune.training.lora import lora_model
from tooltune.training.preference import PairTrainer
from tooltune.training.scoring import RunScorer
from tooltune.training.trainer import TreeTrainer, checkpoints

log = logging.getLogger(__name__)


def fit(job: Job, dataset: Sequence[Encoded], scorer: RunScorer | None, card_facts: Json | None = None) -> None:
    """Goes on from the run's newest checkpoint, if it has one. Leaves the best epoch in `adapter/`.

    `card_facts` are added to the adapter's tooltune.json.
    """
    setup = job.setup
    folder = job.run.path / "checkpoints"
    saved = job.ranks.once(lambda: checkpoints(folder))
    newest = saved[-1] if saved else None
    model = job.ranks.each(lambda: lora_model(setup, newest))
    setup.args.output_dir = str(folder)
    checkpointing = options.checkpointing_choice(setup.trainer)
    kind = PairTrainer if setup.method == "dpo" else TreeTrainer
    trainer = kind(model, setup.args, setup.tokenizer, dataset, setup.sharing, job.ranks, checkpointing)
    loaded = LoadedModel(model, setup.tokenizer, setup.fmt)
    trainer.add_callback(EpochHook(job, trainer, loaded, scorer, card_facts or {}))
    try:
        trainer.train(resume_from_checkpoint=str(newest) if newest else None)
    finally:
        trainer.accelerator.free_memory()
    if speed := trainer.throughput():
        log.info(
            "Sharing factor %(sharing_factor).2f: %(effective_tokens_per_second).0f effective and "
            "%(computed_tokens_per_second).0f computed tokens a second.",
            speed,
        )
