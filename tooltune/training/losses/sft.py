"""Supervised fine-tuning's loss."""

from collections.abc import Sequence

import numpy as np
import torch

from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.forward import Prediction


def cross_entropy(prediction: Prediction, update: Sequence[Datum]) -> torch.Tensor:
    """The weighted mean negative log-likelihood of the update's labels. A pair's rejected side is left out."""
    weights = [row.label_weights * (row is datum) for datum in prediction.datums for row in datum.rows]
    total = sum(float(datum.label_weights.sum()) for datum in update)
    log_probs = prediction.log_probs[:, 0]
    return -(log_probs * log_probs.new_tensor(np.concatenate(weights))).sum() / (total or 1.0)
