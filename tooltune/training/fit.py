"""Trains LoRA on token sequences inside a run folder. `train` and `toolformer` both end here."""

import logging
from collections.abc import Mapping, Sequence

from tooltune.inference.models import LoadedModel
from tooltune.trace import Json
from tooltune.training.calibration import Calibration
from tooltune.training.callbacks import EvalCallback
from tooltune.training.data.batching import NO_EXTRAS, Extras
from tooltune.training.data.datum import Datum, Example, datums_of
from tooltune.training.job import Job
from tooltune.training.lora import lora_model
from tooltune.training.null_space import Decisions, NullSpace
from tooltune.training.scoring import RunScorer
from tooltune.training.trainer import TreeTrainer, checkpoints

log = logging.getLogger(__name__)


def fit(
    job: Job,
    dataset: Sequence[Example],
    scorer: RunScorer | None,
    card_facts: Json | None = None,
    extras: Extras = NO_EXTRAS,
    general: Decisions | None = None,
    probes: Mapping[str, Sequence[Datum]] | None = None,
) -> None:
    """Goes on from the run's newest checkpoint, if it has one. Leaves the best epoch in `adapter/`.

    `card_facts` are added to the adapter's tooltune.json. A new adapter is kept in the null space of the `general`
    conversations, and its odds of a call are calibrated on each kind of `probes`.
    """
    setup = job.setup
    folder = job.run.path / "checkpoints"
    saved = job.ranks.once(lambda: checkpoints(folder))
    newest = saved[-1] if saved else None
    model = job.ranks.each(lambda: lora_model(setup, newest))
    setup.args.output_dir = str(folder)
    kl_datums = datums_of(dataset if setup.kl.data == "all" else dataset[len(dataset) - extras.replay :])
    starts_at_zero = not setup.start.adapter and setup.lora.get("init_lora_weights", True) in (True, "gaussian")
    null_space = (
        NullSpace(model, general, setup.kl.null_space) if general and setup.kl.null_space and starts_at_zero else None
    )
    trainer = TreeTrainer(
        model,
        setup.trainer_args,
        setup.tokenizer,
        dataset,
        setup.sharing,
        job.ranks,
        kl_datums,
        setup.kl.top_k,
        extras,
        null_space,
    )
    loaded = LoadedModel(model, setup.tokenizer, setup.fmt)
    if probes:  # Before the callback that scores and saves, so that both see the calibrated adapter.
        trainer.add_callback(Calibration(trainer, probes, every_epoch=bool(scorer and not scorer.keeps_last)))
    trainer.add_callback(EvalCallback(job, trainer, loaded, scorer, card_facts or {}))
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
