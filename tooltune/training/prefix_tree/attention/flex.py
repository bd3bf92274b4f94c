"""Tree attention by FlexAttention, which has a backward pass on CUDA only."""

from collections.abc import Callable
from functools import cache

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from tooltune.training.prefix_tree.attention.layer import Layer, Pieces, joined
from tooltune.training.prefix_tree.tree import Tree


@cache
def _attention(compiled: bool) -> Callable[..., torch.Tensor]:
    return torch.compile(flex_attention, dynamic=True) if compiled else flex_attention


class FlexKernel:
    @staticmethod
    def takes(layer: Layer, _longest: int) -> bool:
        return not layer.dropout

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._places = torch.arange(tree.past, len(tree.ends), device=device)
        self._ends = torch.from_numpy(tree.ends).to(device)
        self._positions = torch.from_numpy(tree.positions).to(device)
        self._masks: dict[int | None, BlockMask] = {}

    def __call__(self, query: torch.Tensor, keys: Pieces, values: Pieces, layer: Layer) -> torch.Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = self._mask(layer.window)
        cap = layer.softcap
        output = _attention(compiled=query.is_cuda)(
            query.to(layer.dtype),
            joined(keys).to(layer.dtype),
            joined(values).to(layer.dtype),
            score_mod=(lambda score, *_: torch.tanh(score / cap) * cap) if cap else None,
            block_mask=self._masks[layer.window],
            scale=layer.scale,
            enable_gqa=True,
        )
        return output.transpose(1, 2)

    def _mask(self, window: int | None) -> BlockMask:
        ends = self._ends
        positions = self._positions
        places = self._places
        reach = window or len(ends)

        def visible(_batch: torch.Tensor, _head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            query = places[query]
            return (key <= query) & (query < ends[key]) & (positions[query] - positions[key] < reach)

        return create_block_mask(visible, None, None, len(places), len(ends), device=ends.device)
