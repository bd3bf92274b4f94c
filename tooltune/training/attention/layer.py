"""What a layer asks of attention."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Layer:
    """Every kernel takes queries, keys and values as (1, heads, tokens, size), and gives (1, tokens, heads, size)."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0

    def for_every_head(self, states: torch.Tensor) -> torch.Tensor:
        """Keys or values, repeated for the heads that share them."""
        repeats = self.heads // self.key_heads
        return states.repeat_interleave(repeats, 1) if repeats > 1 else states
