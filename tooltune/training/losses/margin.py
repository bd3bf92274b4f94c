"""The margin loss, which keeps the model as sure as it started about when to call a tool and when not to.

KL alone cannot: its gradient fades once the right token is likely, so the margin wears away unseen on easy requests,
and hard ones tip over.
"""

from collections.abc import Sequence

import numpy as np
import torch

from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.forward import Prediction

# These are in log-odds. More certainty than this is not worth holding.
_WIDEST_MARGIN = 8.0
# Over the user's own tools, tuning pushes hardest towards a call, and a model that began unsure would tip over.
_SURE_MARGIN = 4.0
_HUBER_DELTA = 2.0
_LEAST_REST = 1e-6


def lost_margin(prediction: Prediction, update: Sequence[Datum]) -> torch.Tensor:
    """The mean Huber loss on the log-odds that each right decision has lost since the start. A gain costs nothing."""
    rows = prediction.rows
    decisions = [row for row in rows if row.should_call is not None]
    if not decisions:
        return prediction.log_probs.new_zeros(())
    is_decision = np.repeat([row.should_call is not None for row in rows], [len(row.labels) for row in rows])
    now = prediction.log_probs[np.flatnonzero(is_decision), 0]
    before = now.new_tensor([_reference_log_prob(row) for row in decisions])
    side = now.new_tensor([1 if row.should_call else -1 for row in decisions])
    least = now.new_tensor([_SURE_MARGIN if row.must_be_sure else -torch.inf for row in decisions])
    lost = ((side * log_odds(before)).clamp(max=_WIDEST_MARGIN).maximum(least) - side * log_odds(now)).relu()
    lost = lost * now.new_tensor([not row.is_calibrated for row in decisions])
    loss = torch.nn.functional.huber_loss(lost, torch.zeros_like(lost), reduction="sum", delta=_HUBER_DELTA)
    return loss / sum(datum.should_call is not None for datum in update)


def log_odds(log_probs: torch.Tensor) -> torch.Tensor:
    return log_probs - (_LEAST_REST - log_probs.expm1()).log()


def _reference_log_prob(decision: Datum) -> float:
    """Where the call token is not among the top ones, the last of them bounds it."""
    assert decision.reference_top is not None
    [ids], [log_probs] = decision.reference_top.ids, decision.reference_top.log_probs
    return float(log_probs[ids == decision.labels[0]].max(initial=log_probs.min()))
