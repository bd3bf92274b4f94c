"""The losses. Each is a small function, and an update's loss is their weighted sum."""

from collections.abc import Callable, Sequence

import torch

from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.forward import Prediction

# Takes one micro-batch's prediction and all the datums of its update. Gives that micro-batch's part of the mean.
Loss = Callable[[Prediction, Sequence[Datum]], torch.Tensor]


def weighted_sum(*terms: tuple[float, Loss]) -> Loss:
    def loss(prediction: Prediction, update: Sequence[Datum]) -> torch.Tensor:
        return torch.stack([weight * term(prediction, update) for weight, term in terms]).sum()

    return loss
