"""Tree attention by SDPA, one block of queries at a time. It runs on any device and in any precision."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from tooltune.training.prefix_tree.attention.layer import Layer, Pieces, joined
from tooltune.training.prefix_tree.tree import Tree

# Short branches run as one block while that adds at most this share of masked-out work.
_MERGE_WASTE = 0.25


class Block(NamedTuple):
    """Queries, with only the keys that they can see. The last `own` queries are those whose output is kept."""

    queries: np.ndarray
    keys: np.ndarray
    own: int

    @property
    def causal(self) -> bool:
        return self.queries is self.keys


def blocks_of(tree: Tree) -> list[Block]:
    blocks: list[Block] = []
    needed = 0  # Pairs of query and key that the last block's branches would cost apart.
    for path, ancestors in tree.branches:
        own = path[ancestors:]
        if ancestors < len(own):
            # Repeating a few ancestors as queries makes the block causal: no mask, and half of the work is skipped.
            blocks.append(Block(path, path, len(own)))
            continue
        cost = len(own) * len(path)
        if blocks and not blocks[-1].causal:
            queries = np.concatenate([blocks[-1].queries, own])
            keys = np.union1d(blocks[-1].keys, path)
            if len(queries) * len(keys) <= (1 + _MERGE_WASTE) * (needed + cost):
                blocks[-1] = Block(queries, keys, len(queries))
                needed += cost
                continue
        blocks.append(Block(own, path, len(own)))
        needed = cost
    return blocks


class _Gather:
    """One gather for all blocks. A slice for each would make a full-size gradient for each."""

    def __init__(self, parts: list[np.ndarray], tokens: int, device: torch.device) -> None:
        self._sizes = [len(part) for part in parts]
        repeats_tokens = sum(self._sizes) > tokens
        self._index = torch.from_numpy(np.concatenate(parts)).to(device) if repeats_tokens else None

    def __call__(self, states: torch.Tensor) -> list[torch.Tensor]:
        by_token = states.transpose(1, 2)
        if self._index is not None:
            by_token = by_token.index_select(1, self._index)
        return [part.transpose(1, 2) for part in by_token.split(self._sizes, 1)]


class SdpaKernel:
    @staticmethod
    def takes(_layer: Layer, _longest: int) -> bool:
        return True

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        self._blocks = blocks_of(tree)
        # A query that only makes its block causal has its output dropped, so any will do for a token of the past.
        queries = [np.maximum(block.queries - tree.past, 0) for block in self._blocks]
        self._queries = _Gather(queries, len(tree.ids), device)
        self._keys = _Gather([block.keys for block in self._blocks], len(tree.ends), device)
        self._masks: dict[int | None, list[torch.Tensor | None]] = {}

    def __call__(self, query: torch.Tensor, keys: Pieces, values: Pieces, layer: Layer) -> torch.Tensor:
        if layer.window not in self._masks:  # Made once for all layers.
            self._masks[layer.window] = [self._mask(block, layer) for block in self._blocks]
        # With grouped heads, the CPU kernel leaves threads idle, and CUDA's masked one falls back to a slow path.
        states = [self._keys(layer.for_every_head(joined(pieces))) for pieces in (keys, values)]
        masks = self._masks[layer.window]
        outputs = []
        for block, q, k, v, mask in zip(self._blocks, self._queries(query), *states, masks, strict=True):
            if layer.softcap:
                output = _capped(q, k, v, mask, layer)
            else:
                output = scaled_dot_product_attention(q, k, v, mask, layer.dropout, mask is None, scale=layer.scale)
            output = output.transpose(1, 2)
            outputs.append(output if block.own == len(block.queries) else output[:, -block.own :])
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def _mask(self, block: Block, layer: Layer) -> torch.Tensor | None:
        """None stands for plain causal attention."""
        if block.causal and (not layer.window or len(block.keys) <= layer.window):
            return None
        asking = block.queries[:, None]
        visible = (block.keys <= asking) & (asking < self._tree.ends[block.keys])
        if layer.window:
            visible &= self._tree.positions[asking] - self._tree.positions[block.keys] < layer.window
        return torch.where(torch.from_numpy(visible).to(self._device), 0.0, -torch.inf).to(layer.dtype)


def _capped(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, layer: Layer
) -> torch.Tensor:
    """Gemma 2's soft cap, which SDPA lacks."""
    assert layer.softcap
    scores = torch.tanh(query @ key.transpose(2, 3) * (layer.scale / layer.softcap)) * layer.softcap
    if mask is None:
        mask = torch.full_like(scores[0, 0], -torch.inf).triu(1)
    weights = (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype)
    return torch.dropout(weights, layer.dropout, True) @ value
