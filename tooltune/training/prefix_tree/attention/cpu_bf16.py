"""Attention from plain bf16 matrix products. Where a CPU is fast at those, torch's flash kernel leaves that unused.

Queries have the shape (heads that share keys, key heads, tokens, size), and keys and values (key heads, tokens, size).
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import pad

# So many scores stay in the processor's cache.
_SCORES_IN_A_BLOCK = 2**20


def _rows(states: torch.Tensor) -> torch.Tensor:
    """One matrix for each key head, with a token's rows together."""
    return states.permute(1, 2, 0, 3).flatten(1, 2)


def _by_head(blocks: list[torch.Tensor], group: int) -> torch.Tensor:
    """Undoes `_rows`, in fp32."""
    return torch.cat(blocks, 1).float().unflatten(1, (-1, group)).permute(2, 0, 1, 3)


def _less(rows: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    """With two more columns, so that a product with `_with_ones` has each row's amount taken off.

    That happens in the product's fp32 sum, so the scores that matter are near 0 when they are rounded.
    One bf16 column would hold the amount too coarsely.
    """
    coarse = amounts.bfloat16()
    return torch.cat([rows, -coarse, (coarse - amounts).bfloat16()], -1)


def _with_ones(states: torch.Tensor) -> torch.Tensor:
    return pad(states, (0, 2), value=1)


def _blocks(rows: torch.Tensor, keys: torch.Tensor) -> Iterator[slice]:
    step = max(1, _SCORES_IN_A_BLOCK // keys.shape[:2].numel())
    return (slice(start, start + step) for start in range(0, rows.shape[1], step))


def _scores(rows: torch.Tensor, key_columns: torch.Tensor, block: slice, group: int, causal: bool) -> torch.Tensor:
    scores = rows.contiguous() @ key_columns
    length = scores.shape[2]
    if causal and (early := min(scores.shape[1], length * group - block.start)) > 0:
        tokens = torch.arange(block.start, block.start + early) // group
        scores[:, :early].masked_fill_(torch.arange(length) > tokens[:, None], -torch.inf)
    return scores


def forward(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    group = len(query)
    rows = _rows(query)
    key_columns = _with_ones(keys * scale).mT.contiguous()
    values = _with_ones(values)  # Those columns sum the weights.
    highest, totals = [], []
    for block in _blocks(rows, keys):
        highest.append(_scores(pad(rows[:, block], (0, 2)), key_columns, block, group, causal).amax(-1, keepdim=True))
        totals.append(_scores(_less(rows[:, block], highest[-1]), key_columns, block, group, causal).exp_() @ values)
    total = _by_head(totals, group)
    return total[..., :-2] / total[..., -1:], total[..., -1].log() + _by_head(highest, group)[..., 0]


def backward(
    grad: torch.Tensor,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    output: torch.Tensor,
    log_sums: torch.Tensor,
    causal: bool,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of the query, the keys and the values, in fp32."""
    group = len(query)
    queries = _rows(_less(query, log_sums[..., None]))
    grads = _rows(_less(grad, (grad.float() * output).sum(-1, keepdim=True)))
    keys = (keys * scale).contiguous()
    key_columns, value_columns = (_with_ones(each).mT.contiguous() for each in (keys, values))
    of_query = []
    of_keys, of_values = torch.zeros(2, *keys.mT.shape)
    for block in _blocks(queries, keys):
        shares = _scores(queries[:, block], key_columns, block, group, causal).exp_()
        of_values += grads[:, block, :-2].mT.contiguous() @ shares
        of_scores = (grads[:, block].contiguous() @ value_columns).mul_(shares)
        of_keys += queries[:, block, :-2].mT.contiguous() @ of_scores
        of_query.append(of_scores @ keys)
    return _by_head(of_query, group), of_keys.mT * scale, of_values.mT
