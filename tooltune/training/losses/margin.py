"""The margin loss, which keeps the model as sure as it started about when to call a tool and when not to.

KL alone cannot: its gradient fades once the right token is likely, so the margin wears away unseen on easy requests,
and hard ones tip over. A gain costs as much as a loss. If it were free, the model could learn to refuse the wordings
of replay, and drift towards a call on all others.
"""

from collections.abc import Sequence

import numpy as np
import torch

from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.forward import Prediction

# These are in log-odds. More certainty than this is not worth holding.
_WIDEST_MARGIN = 10.0
# Over the user's own tools, tuning pushes hardest towards a call, and a model that began unsure would tip over.
_SURE_MARGIN = 4.0
_HUBER_DELTA = 2.0
_LEAST_REST = 1e-6


def lost_margin(prediction: Prediction, update: Sequence[Datum]) -> torch.Tensor:
    """The mean Huber loss on how far the log-odds of each right decision have moved from where they should be."""
    rows = prediction.rows
    decisions = [row for row in rows if row.should_call is not None]
    if not decisions:
        return prediction.log_probs.new_zeros(())
    is_decision = np.repeat([row.should_call is not None for row in rows], [len(row.labels) for row in rows])
    log_probs = prediction.log_probs[np.flatnonzero(is_decision), 0]
    side = log_probs.new_tensor([1 if row.should_call else -1 for row in decisions])
    now = side * _log_odds(log_probs)
    before = side * _log_odds(log_probs.new_tensor([_reference_log_prob(row) for row in decisions]))
    must_be_sure = log_probs.new_tensor([row.must_be_sure for row in decisions]).bool()
    least = torch.where(must_be_sure, before.clamp(min=_SURE_MARGIN), before).clamp(max=_WIDEST_MARGIN)
    is_bound = log_probs.new_tensor([not _is_among_the_top(row) for row in decisions]).bool()
    most = before.masked_fill(must_be_sure | is_bound | (before >= _WIDEST_MARGIN), torch.inf)
    wanted = now.detach().clamp(least, most)
    loss = torch.nn.functional.huber_loss(now, wanted, reduction="sum", delta=_HUBER_DELTA)
    return loss / sum(datum.should_call is not None for datum in update)


def _log_odds(log_probs: torch.Tensor) -> torch.Tensor:
    return log_probs - (_LEAST_REST - log_probs.expm1()).log()


def _is_among_the_top(decision: Datum) -> bool:
    assert decision.reference_top is not None
    return decision.labels[0] in decision.reference_top.ids


def _reference_log_prob(decision: Datum) -> float:
    """Where the call token is not among the top ones, the last of them bounds it."""
    assert decision.reference_top is not None
    [ids], [log_probs] = decision.reference_top.ids, decision.reference_top.log_probs
    return float(log_probs[ids == decision.labels[0]].max(initial=log_probs.min()))
