"""The KL divergence from the starting model, which holds the trained one near it."""

from collections.abc import Sequence

import numpy as np
import torch

from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.forward import Prediction

# Keeps the logarithm finite where the top tokens take all the probability.
_LEAST_REST = 1e-6


def kl_divergence(prediction: Prediction, update: Sequence[Datum]) -> torch.Tensor:
    """KL(reference ‖ model), as a mean over the update's labels that have a reference.

    It is exact over the reference's top tokens, and counts all other tokens as one.
    """
    rows = prediction.rows
    tops = [row.reference_top.log_probs for row in rows if row.reference_top]
    if not tops:
        return prediction.log_probs.new_zeros(())
    has_reference = np.repeat([row.reference_top is not None for row in rows], [len(row.labels) for row in rows])
    model = _with_rest(prediction.log_probs[np.flatnonzero(has_reference), 1:])
    reference = _with_rest(model.new_tensor(np.concatenate(tops)))
    labels = sum(len(datum.labels) for datum in update if datum.reference_top)
    return (reference.exp() * (reference - model)).sum() / labels


def _with_rest(log_probs: torch.Tensor) -> torch.Tensor:
    rest = (1 - log_probs.exp().sum(1, keepdim=True)).clamp(min=0) + _LEAST_REST
    return torch.cat([log_probs, rest.log()], 1)
