"""Direct preference optimisation: the losses of a pair, under TRL's names for `loss_type`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import logsigmoid

from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.forward import Prediction


@dataclass(frozen=True)
class Margins:
    """For each pair: how far each reply's log-probability has risen over the reference's, and its tokens."""

    chosen: torch.Tensor
    rejected: torch.Tensor
    chosen_tokens: torch.Tensor
    rejected_tokens: torch.Tensor
    beta: float
    # The share of pairs that are taken to be labelled the wrong way round.
    label_smoothing: float

    @property
    def lead(self) -> torch.Tensor:
        return self.beta * (self.chosen - self.rejected)

    @property
    def lead_per_token(self) -> torch.Tensor:
        return self.beta * (self.chosen / self.chosen_tokens - self.rejected / self.rejected_tokens)


def _robust(margins: Margins) -> torch.Tensor:
    flipped = margins.label_smoothing
    return (flipped * logsigmoid(-margins.lead) - (1 - flipped) * logsigmoid(margins.lead)) / (1 - 2 * flipped)


def _apo_zero(margins: Margins) -> torch.Tensor:
    return (-margins.beta * margins.chosen).sigmoid() + (margins.beta * margins.rejected).sigmoid()


PAIR_LOSSES: dict[str, Callable[[Margins], torch.Tensor]] = {
    "sigmoid": lambda margins: -logsigmoid(margins.lead),
    "sigmoid_norm": lambda margins: -logsigmoid(margins.lead_per_token),
    "hinge": lambda margins: (1 - margins.lead).relu(),
    "ipo": lambda margins: ((margins.lead_per_token - 0.5) / margins.beta).square(),
    "robust": _robust,
    "apo_zero": _apo_zero,
}


def dpo(
    prediction: Prediction, update: Sequence[Datum], kind: str, beta: float, label_smoothing: float
) -> torch.Tensor:
    """The mean over the update's pairs. A datum that is no pair adds nothing."""
    rows = prediction.rows
    log_probs = prediction.row_log_probs()
    gains = log_probs - log_probs.new_tensor([row.reference_log_prob or 0.0 for row in rows])
    lengths = log_probs.new_tensor([len(row.labels) for row in rows])
    chosen = [number for number, row in enumerate(rows) if row.rejected]
    rejected = [number + 1 for number in chosen]
    margins = Margins(gains[chosen], gains[rejected], lengths[chosen], lengths[rejected], beta, label_smoothing)
    return PAIR_LOSSES[kind](margins).sum() / max(1, sum(datum.rejected is not None for datum in update))
