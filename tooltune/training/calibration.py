"""Calibration: moves the adapter until it is no readier to make a needless call than the starting model was.

Data that is nearly all calls can raise the odds of a call on all requests by much the same amount, and close ones
then tip over. The rise differs from seed to seed, and a loss that pushes back overshoots under Adam. So it is measured
after training, and undone by Newton's method, whose step has just the size that is needed.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tooltune.errors import missing_from_run
from tooltune.training.data.datum import Datum, Example
from tooltune.training.losses.margin import log_odds
from tooltune.training.prefix_tree.forward import Prediction
from tooltune.training.trainer import TreeTrainer
from tooltune.utils.files import read_json, write_json

log = logging.getLogger(__name__)

FILE = "calibration.json"
# Data with more replies in words teaches when to call, and calibration could move what it taught.
LEAST_SHARE_OF_CALLS = 0.9

_MOST_STEPS = 3
# In log-odds. Rounding in bf16 moves the mean by about this much.
_TOLERANCE = 0.05


class Calibration(TrainerCallback):
    """Calibrates after the last update, or with `every_epoch` after each epoch, since any may then be kept.

    Each kind of probe is calibrated by itself, since a fall on one would hide a rise on another.
    """

    def __init__(self, trainer: TreeTrainer, probes: Mapping[str, Sequence[Datum]], every_epoch: bool) -> None:
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._probes = {kind: trainer.updates.update([Example(list(each))]) for kind, each in probes.items()}
        self._every_epoch = every_epoch
        self._file = Path(trainer.args.output_dir) / FILE

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if state.global_step and not self._ranks.once(self._file.exists):
            raise missing_from_run(self._file)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step == 0:
            before = {kind: self._measure(kind) for kind in self._probes}
            self._trainer.model.zero_grad()
            self._ranks.once(lambda: write_json(self._file, {"log_odds": before}))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        ends_an_epoch = state.global_step % len(self._trainer.updates) == 0
        if state.global_step == state.max_steps or (self._every_epoch and ends_an_epoch):
            self._calibrate()

    def _calibrate(self) -> None:
        log.info("Calibrating the odds of a call.")
        before = self._ranks.once(lambda: read_json(self._file))["log_odds"]
        weights = [weight for weight in self._trainer.model.parameters() if weight.requires_grad]
        for kind in self._probes:
            found, left = undo_rise(partial(self._measure, kind, before[kind]), weights)
            log.info("On requests %s, the log-odds had moved by %+.2f, and %+.2f is left.", kind, found, left)
        self._trainer.model.zero_grad()

    def _measure(self, kind: str, before: float = 0) -> float:
        """How far these probes' mean log-odds of a call are above `before`. It leaves their gradient on the weights."""
        model = self._trainer.model
        model.zero_grad()
        model.eval()
        mean = self._trainer.accumulate(self._probes[kind], _mean_log_odds, torch.Tensor.backward)
        model.train()
        return fmean(self._ranks.gather(mean.item())) - before


def undo_rise(measure: Callable[[], float], weights: Sequence[torch.Tensor]) -> tuple[float, float]:
    """Gives the rise as it was found, and as it is left. `measure` gives it, and puts its gradient on the weights."""
    found = rise = measure()
    for _ in range(_MOST_STEPS):
        if rise <= _TOLERANCE:
            break
        kept = [weight.detach().clone() for weight in weights]
        _lower_by(rise, weights)
        if not abs(after := measure()) < rise:  # Where the gradient has faded, a step can go far astray.
            _restore(weights, kept)
            break
        rise = after
    return found, rise


@torch.no_grad()
def _lower_by(rise: float, weights: Sequence[torch.Tensor]) -> None:
    """Makes the smallest change that would do it, if the log-odds were linear in the weights."""
    moved = [(weight, weight.grad) for weight in weights if weight.grad is not None]
    slope = torch.nn.utils.get_total_norm([gradient for _, gradient in moved]) ** 2
    size = float(rise / slope)
    for weight, gradient in moved:
        weight -= size * gradient


@torch.no_grad()
def _restore(weights: Sequence[torch.Tensor], kept: Sequence[torch.Tensor]) -> None:
    for weight, values in zip(weights, kept, strict=True):
        weight.copy_(values)


def _mean_log_odds(prediction: Prediction, update: Sequence[Datum]) -> torch.Tensor:
    return log_odds(prediction.log_probs[:, 0]).sum() / len(update)
