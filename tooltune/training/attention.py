"""Attention over a prefix tree, through transformers' attention interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tooltune.training.tree import Tree

NAME = "tooltune_tree"
# Short branches run as one block while that adds at most this share of masked-out work.
_MERGE_WASTE = 0.25


class Layout:
    """The tree cut into blocks of queries, each with only the keys that it can see."""

    def __init__(self, tree: Tree, device: torch.device, flex: bool = False) -> None:
        self.tree, self.device, self.flex = tree, device, flex
        self.windows_seen: set[int | None] = set()
        self._blocks = _blocks(tree)
        self._masks: dict[int | None, Any] = {}
        queries, keys, self.own = zip(*self._blocks, strict=True)
        self.query_sizes, self.key_sizes = [len(each) for each in queries], [len(each) for each in keys]
        self.queries, self.keys = (self._gather_index(np.concatenate(each)) for each in (queries, keys))

    def _gather_index(self, index: np.ndarray) -> torch.Tensor | None:
        return None if len(index) == len(self.tree.ids) else torch.from_numpy(index).to(self.device)

    def visible(self, queries: np.ndarray, keys: np.ndarray, window: int | None) -> torch.Tensor:
        asking, positions = queries[:, None], self.tree.positions
        seen = (keys <= asking) & (asking < self.tree.ends[keys])
        if window:
            seen &= positions[asking] - positions[keys] < window
        return torch.from_numpy(seen).to(self.device)

    def masks(self, window: int | None, dtype: torch.dtype) -> list[torch.Tensor | None]:
        """One for each block, made once for all layers. None stands for plain causal attention."""
        if window not in self._masks:
            self._masks[window] = [
                None
                if queries is keys and len(keys) <= (window or len(keys))
                else torch.where(self.visible(queries, keys, window), 0.0, -torch.inf).to(dtype)
                for queries, keys, _ in self._blocks
            ]
        return self._masks[window]

    def block_mask(self, window: int | None) -> Any:
        from torch.nn.attention.flex_attention import create_block_mask

        if window not in self._masks:
            ends, positions = (torch.from_numpy(each).to(self.device) for each in (self.tree.ends, self.tree.positions))
            size, reach = len(ends), window or len(ends)

            def visible(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
                return (key <= query) & (query < ends[key]) & (positions[query] - positions[key] < reach)

            self._masks[window] = create_block_mask(visible, None, None, size, size, device=self.device)
        return self._masks[window]


def _blocks(tree: Tree) -> list[tuple[np.ndarray, np.ndarray, int]]:
    """Queries, keys, and how many of the last queries are the block's own."""
    blocks: list[tuple[np.ndarray, np.ndarray, int]] = []
    needed = 0
    for path, ancestors in tree.runs:
        own = path[ancestors:]
        if ancestors < len(own):
            # Repeating a few ancestors as queries makes the block causal: no mask, and half of the work is skipped.
            blocks.append((path, path, len(own)))
            continue
        if blocks and blocks[-1][0] is not blocks[-1][1]:
            queries, keys = np.concatenate([blocks[-1][0], own]), np.union1d(blocks[-1][1], path)
            if len(queries) * len(keys) <= (1 + _MERGE_WASTE) * (needed + len(own) * len(path)):
                blocks[-1], needed = (queries, keys, len(queries)), needed + len(own) * len(path)
                continue
        blocks.append((own, path, len(own)))
        needed = len(own) * len(path)
    return blocks


def _split(states: torch.Tensor, index: torch.Tensor | None, sizes: list[int]) -> list[torch.Tensor]:
    """One gather for all blocks. A slice for each would make a full-size gradient for each."""
    by_token = states.transpose(1, 2)
    parts = (by_token if index is None else by_token.index_select(1, index)).split(sizes, 1)
    return [part.transpose(1, 2) for part in parts]


def _capped(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    cap: float,
    dropout: float,
) -> torch.Tensor:
    """Gemma 2's soft cap, which SDPA lacks."""
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / cap)) * cap
    mask = torch.full_like(scores[0, 0], -torch.inf).triu(1) if mask is None else mask
    return torch.dropout((scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype), dropout, True) @ value


def tree_attention(
    _module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: torch.Tensor | None = None,
    *,
    tree_layout: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    layout, scale = tree_layout, scaling or query.shape[-1] ** -0.5
    layout.windows_seen.add(sliding_window)
    if layout.flex:
        capped = (lambda score, *_: torch.tanh(score / softcap) * softcap) if softcap else None
        query, key = query.to(value.dtype), key.to(value.dtype)
        output = _flex(query.is_cuda)(
            query, key, value, capped, layout.block_mask(sliding_window), scale, enable_gqa=True
        )
        return output.transpose(1, 2), None
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        # With grouped heads, the CPU kernel leaves threads idle, and CUDA's masked one falls back to a slow path.
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    queries = _split(query, layout.queries, layout.query_sizes)
    keys, values = (_split(each, layout.keys, layout.key_sizes) for each in (key, value))
    outputs = []
    for q, k, v, mask, own in zip(
        queries, keys, values, layout.masks(sliding_window, value.dtype), layout.own, strict=True
    ):
        if softcap:
            output = _capped(q, k, v, mask, scale, softcap, dropout)
        else:
            output = scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale)
        output = output.transpose(1, 2)
        outputs.append(output if own == output.shape[1] else output[:, -own:])
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], None


@cache
def _flex(fused: bool) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True) if fused else flex_attention


@contextmanager
def tree_attention_in(model: Any) -> Iterator[None]:
    """Keep it open through the backward pass, in which checkpointed layers run again."""
    AttentionInterface.register(NAME, tree_attention)
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, NAME
    try:
        yield
    finally:
        config._attn_implementation = before
