"""The losses of a pair, under TRL's names for `loss_type`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import logsigmoid

SFT = "sft"


@dataclass(frozen=True)
class Margins:
    """For each pair: how far each reply's log-probability has risen over the reference's, and its tokens."""

    chosen: torch.Tensor
    rejected: torch.Tensor
    chosen_tokens: torch.Tensor
    rejected_tokens: torch.Tensor
    beta: float
    # The share of pairs that are taken to be labelled the wrong way round.
    flipped: float

    @property
    def lead(self) -> torch.Tensor:
        return self.beta * (self.chosen - self.rejected)

    @property
    def lead_per_token(self) -> torch.Tensor:
        return self.beta * (self.chosen / self.chosen_tokens - self.rejected / self.rejected_tokens)


def _robust(margins: Margins) -> torch.Tensor:
    flipped = margins.flipped
    return (flipped * logsigmoid(-margins.lead) - (1 - flipped) * logsigmoid(margins.lead)) / (1 - 2 * flipped)


def _apo_zero(margins: Margins) -> torch.Tensor:
    return (-margins.beta * margins.chosen).sigmoid() + (margins.beta * margins.rejected).sigmoid()


LOSSES: dict[str, Callable[[Margins], torch.Tensor]] = {
    "sigmoid": lambda margins: -logsigmoid(margins.lead),
    "sigmoid_norm": lambda margins: -logsigmoid(margins.lead_per_token),
    "hinge": lambda margins: (1 - margins.lead).relu(),
    "ipo": lambda margins: ((margins.lead_per_token - 0.5) / margins.beta).square(),
    "robust": _robust,
    "apo_zero": _apo_zero,
}
