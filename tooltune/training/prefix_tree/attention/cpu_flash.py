"""Tree attention on a CPU, with no mask and no copy of any key.

Each segment of the tree is attended to by itself and all that descends from it, which are neighbours in depth-first
order. That is one causal call of torch's flash kernel. The calls are then merged by their log-sum-exps, as ring
attention does. SDPA hides those, so the kernel is called by its own name; the self-check compares the two.
"""

from typing import Any, NamedTuple

import torch

from tooltune.inference import cpu
from tooltune.training.prefix_tree.attention import cpu_bf16
from tooltune.training.prefix_tree.attention.layer import Layer, Pieces
from tooltune.training.prefix_tree.tree import Tree

# The kernel skips hidden keys only in blocks of 512, so a long segment runs faster in shorter parts.
_CAUSAL_KEYS = 256
# Queries times keys, from which a part repays the many calls of `cpu_bf16`.
_LARGE_PART = 2**15


class _Part(NamedTuple):
    """Some of the tree's queries, against some keys of one piece."""

    queries: slice
    piece: int
    keys: slice
    causal: bool


class CpuFlashKernel:
    @staticmethod
    def takes(layer: Layer, longest: int) -> bool:
        sees_all = not layer.window or longest <= layer.window
        return sees_all and layer.key_size == layer.value_size and not layer.softcap and not layer.dropout

    def __init__(self, tree: Tree, _device: torch.device) -> None:
        # With more queries than keys, the causal rule lets the later queries see every key.
        self._own = [
            _Part(
                queries=slice(first, int(tree.ends[tree.past + start]) - tree.past),
                piece=-1,
                keys=slice(first, min(first + _CAUSAL_KEYS, stop)),
                causal=True,
            )
            for start, stop, _ in tree.segments
            for first in range(start, stop, _CAUSAL_KEYS)
        ]

    def __call__(self, query: torch.Tensor, keys: Pieces, values: Pieces, layer: Layer) -> torch.Tensor:
        past = [_Part(slice(None), piece, slice(None), causal=False) for piece in range(len(keys) - 1)]
        states = [each.to(layer.dtype) for each in (query, *keys, *values)]
        return _InParts.apply(past + self._own, layer.scale, *states)


def _grouped(states: torch.Tensor, key_heads: int) -> torch.Tensor:
    """Heads that share keys become rows of a batch, so that the keys need no copy and every thread has work."""
    return states[0].unflatten(0, (key_heads, -1)).transpose(0, 1)


def _by_token(states: torch.Tensor) -> torch.Tensor:
    """Undoes `_grouped`, to (1, tokens, heads, size)."""
    return states.permute(2, 1, 0, 3).flatten(1, 2)[None]


def _inputs(part: _Part, query: torch.Tensor, states: Pieces) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    keys, values = (
        each[part.piece][0, :, part.keys] for each in (states[: len(states) // 2], states[len(states) // 2 :])
    )
    return query[:, :, part.queries], keys, values


def _suits_bf16_products(query: torch.Tensor, keys: torch.Tensor) -> bool:
    is_large = query.shape[2] * keys.shape[1] >= _LARGE_PART
    return is_large and query.dtype == torch.bfloat16 and cpu.prefers_onednn(query.dtype)


def _forward(inputs: Pieces, causal: bool, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    query, keys, values = inputs
    if _suits_bf16_products(query, keys):
        return cpu_bf16.forward(query, keys, values, causal, scale)
    shared = (each.expand(len(query), -1, -1, -1) for each in (keys, values))
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, *shared, is_causal=causal, scale=scale)


def _backward(
    grad: torch.Tensor, inputs: Pieces, output: torch.Tensor, log_sums: torch.Tensor, causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Given the merged output and log-sum-exp, it gives one part's share of the whole gradient."""
    query, keys, values = inputs
    if _suits_bf16_products(query, keys):
        return cpu_bf16.backward(grad, query, keys, values, output, log_sums, causal, scale)
    # In bf16 the kernel compiles its products for each new shape, which takes far longer than a short part does.
    shared = (each.float().expand(len(query), -1, -1, -1) for each in (keys, values))
    of_query, of_keys, of_values = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad.float(), query.float(), *shared, output.float(), log_sums, 0.0, causal, scale=scale
    )
    return of_query, of_keys.sum(0), of_values.sum(0)


class _InParts(torch.autograd.Function):
    """`states` are the pieces of the keys, and then those of the values."""

    @staticmethod
    def forward(ctx: Any, parts: list[_Part], scale: float, query: torch.Tensor, *states: torch.Tensor) -> torch.Tensor:
        key_heads = states[0].shape[1]
        _, heads, tokens, size = query.shape
        result = query.new_zeros(1, tokens, heads, size, dtype=torch.float32)
        output = _grouped(result.transpose(1, 2), key_heads)
        log_sums = output.new_full(output.shape[:-1], -torch.inf)
        grouped = _grouped(query, key_heads)
        for part in parts:
            found, log_sum = _forward(_inputs(part, grouped, states), part.causal, scale)
            so_far = log_sums[:, :, part.queries]
            output[:, :, part.queries].lerp_(found.float(), (log_sum - so_far).sigmoid_()[..., None])
            so_far.copy_(torch.logaddexp(so_far, log_sum))
        result = result.to(query.dtype)
        ctx.save_for_backward(result, log_sums, query, *states)
        ctx.parts = parts
        ctx.scale = scale
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        dtype = grad.dtype
        result, log_sums, query, *states = ctx.saved_tensors
        key_heads = states[0].shape[1]
        grad, output = (_grouped(each.transpose(1, 2), key_heads) for each in (grad, result))
        grouped = _grouped(query, key_heads)
        query_grad = torch.zeros_like(output, dtype=torch.float32)
        state_grads = [torch.empty_like(each) for each in states]  # Every key is in exactly one part.
        key_grads, value_grads = state_grads[: len(states) // 2], state_grads[len(states) // 2 :]
        for part in ctx.parts:
            its_grad, its_output, its_log_sums = (each[:, :, part.queries] for each in (grad, output, log_sums))
            of_query, of_keys, of_values = _backward(
                its_grad, _inputs(part, grouped, states), its_output, its_log_sums, part.causal, ctx.scale
            )
            query_grad[:, :, part.queries] += of_query
            key_grads[part.piece][0, :, part.keys] = of_keys
            value_grads[part.piece][0, :, part.keys] = of_values
        return None, None, *(each.to(dtype) for each in (_by_token(query_grad).transpose(1, 2), *state_grads))
