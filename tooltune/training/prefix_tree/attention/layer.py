"""What a layer asks of attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

# Keys or values in the order of the tokens: those of each prefix that ran earlier, and last the tree's own.
Pieces = Sequence[torch.Tensor]


def joined(pieces: Pieces) -> torch.Tensor:
    return torch.cat(list(pieces), 2) if len(pieces) > 1 else pieces[0]


@dataclass(frozen=True)
class Layer:
    """An attention layer's shape and options.

    Every kernel takes queries, keys and values as (1, heads, tokens, size), and gives (1, tokens, heads, size).
    """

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
