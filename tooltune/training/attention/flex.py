"""Tree attention by FlexAttention, which has a backward pass on CUDA only."""

from collections.abc import Callable
from functools import cache

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from tooltune.training.attention.layer import Layer
from tooltune.training.tree import Tree


@cache
def _attention(compiled: bool) -> Callable[..., torch.Tensor]:
    return torch.compile(flex_attention, dynamic=True) if compiled else flex_attention


class FlexKernel:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._ends = torch.from_numpy(tree.ends).to(device)
        self._positions = torch.from_numpy(tree.positions).to(device)
        self._masks: dict[int | None, BlockMask] = {}

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layer: Layer) -> torch.Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = self._mask(layer.window)
        cap = layer.softcap
        output = _attention(compiled=query.is_cuda)(
            query.to(layer.dtype),
            key.to(layer.dtype),
            value,
            score_mod=(lambda score, *_: torch.tanh(score / cap) * cap) if cap else None,
            block_mask=self._masks[layer.window],
            scale=layer.scale,
            enable_gqa=True,
        )
        return output.transpose(1, 2)

    def _mask(self, window: int | None) -> BlockMask:
        ends = self._ends
        positions = self._positions
        reach = window or len(ends)

        def visible(_batch: torch.Tensor, _head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return (key <= query) & (query < ends[key]) & (positions[query] - positions[key] < reach)

        return create_block_mask(visible, None, None, len(ends), len(ends), device=ends.device)
