"""Sizes a run from its data: what `auto` means for the number of epochs, validation and replay."""

import math
from dataclasses import replace

from trl import SFTConfig

from tooltune.config import AUTO, Config
from tooltune.evaluation.suite import VALIDATION
from tooltune.store.records import Schedule

# Data that fills this many updates is trained on once. A quarter as much gets two epochs, and so on.
_UPDATES_FOR_ONE_EPOCH = 250
_DPO_EPOCHS = 2
_DPO_LEARNING_RATE = 5e-5
# With fewer traces than this, none can be spared from training for good.
_LITTLE_DATA = 500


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
