"""Sizes a run from its data: what `auto` means for the batch size, the epochs, validation and replay."""

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from statistics import fmean

from trl import SFTConfig

from tooltune.config import AUTO, Config
from tooltune.evaluation.suite import VALIDATION
from tooltune.store.records import Schedule
from tooltune.training.data.datum import Example, datums_of, rows_of
from tooltune.training.prefix_tree.tree import distinct_tokens

# Data that fills this many updates is trained on once. A quarter as much gets two epochs, and so on.
_UPDATES_FOR_ONE_EPOCH = 250
_DPO_EPOCHS = 2
_DPO_LEARNING_RATE = 5e-5
# With fewer traces than this, none can be spared from training for good.
_LITTLE_DATA = 500
_LARGEST_BATCH = 32
# A batch is doubled only if that multiplies its tokens by less than this, and leaves an epoch this many updates.
_CHEAP_DOUBLING = 1.5
_FEWEST_UPDATES = 25


def settled(config: Config, rate_is_chosen: bool) -> Config:
    """Settles the defaults that depend on other settings alone."""
    if config.method != "dpo":
        return config
    trainer = dict(config.trainer)
    if not rate_is_chosen and trainer["learning_rate"] == Config().trainer["learning_rate"]:
        trainer["learning_rate"] = _DPO_LEARNING_RATE  # At SFT's rate, preference tuning soon ruins a model.
    if trainer["num_train_epochs"] == AUTO:
        trainer["num_train_epochs"] = _DPO_EPOCHS
    validation = 0.0 if config.data.validation == AUTO else config.data.validation
    return replace(config, trainer=trainer, data=replace(config.data, validation=validation, replay=0.0))


def validation_share(config: Config) -> float | str:
    """`auto` holds nothing out if nothing is scored, or if the user has named what is."""
    scoring = config.eval
    is_needed = scoring.tasks == VALIDATION or not (scoring.tasks or scoring.path or scoring.categories)
    return 0.0 if config.data.validation == AUTO and not (scoring.enabled and is_needed) else config.data.validation


def traces_per_update(config: Config, smallest: int, dataset: Sequence[Example]) -> int:
    """Short traces over one tool list get a larger batch, since each update pays for that list once."""
    size = smallest
    if config.trainer["per_device_train_batch_size"] != AUTO or config.method != "sft":
        return size
    while 2 * size <= min(_LARGEST_BATCH, len(dataset) / _FEWEST_UPDATES):
        if _tokens_in_a_batch(dataset, 2 * size) >= _CHEAP_DOUBLING * _tokens_in_a_batch(dataset, size):
            break
        size *= 2
    return size


def _tokens_in_a_batch(dataset: Sequence[Example], size: int) -> float:
    """Counted from the data alone, so that every device and seed gets the same batch size."""
    rng = Random(0)
    batches = (rng.sample(dataset, size) for _ in range(_FEWEST_UPDATES))
    return fmean(distinct_tokens(rows_of(datums_of(batch))) for batch in batches)


def choose(config: Config, args: SFTConfig, traces: int, held_out: int, traces_per_update: int) -> Schedule:
    """`traces` are trained on from the start, and `held_out` are in the validation split."""
    per_epoch = math.ceil(traces / traces_per_update)
    epochs = config.trainer["num_train_epochs"]
    if args.max_steps > 0:
        epochs = args.max_steps / per_epoch
    elif epochs == AUTO:
        epochs = max(1, round(math.sqrt(_UPDATES_FOR_ONE_EPOCH / per_epoch)))
    schedule = Schedule(epochs=epochs, updates=args.max_steps if args.max_steps > 0 else math.ceil(epochs * per_epoch))
    is_asked_for = config.data.hold_out_tools or (config.eval.tasks == VALIDATION and epochs < 2)
    if held_out and config.data.validation == AUTO and traces < _LITTLE_DATA and not is_asked_for:
        schedule.held_out_until = int(epochs / 2)
    return schedule
