"""How long a model takes for a token, from its shape and the timed speed of its two costly kernels."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from transformers import PreTrainedConfig

from tooltune.inference.cpu import linear
from tooltune.training.prefix_tree import memory

# The share of a pass that goes to the layers' matrix products and attention.
_EFFICIENCY = 0.65
_TIMED_SECONDS = 0.15
_HEAD_SIZE = 64


@dataclass(frozen=True)
class Pace:
    """Seconds in a forward pass: for a token's matrix products, and for each token that it attends to."""

    products: float
    attention: float

    @classmethod
    def timed(cls, shape: PreTrainedConfig, device: torch.device, dtype: torch.dtype, ranks: int) -> "Pace":
        products, attention = _operations_per_second(device, dtype)
        layers = shape.num_hidden_layers / (_EFFICIENCY * ranks)
        weights = memory.weights_in_a_layer(shape, getattr(shape, "num_experts_per_tok", None) or 1)
        return cls(layers * 2 * weights / products, layers * 4 * shape.hidden_size / attention)

    def forward(self, context: float) -> float:
        return self.products + context * self.attention

    def training(self, context: float) -> float:
        """Backward, frozen weights take one more product, and attention takes five where it took two."""
        return 2 * self.products + 3.5 * context * self.attention


@cache
def _operations_per_second(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """In a matrix product and in attention. On a CPU in bf16, the first may be six times the second."""
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    heads = matrix.view(1, -1, size, _HEAD_SIZE)
    attend = torch.nn.functional.scaled_dot_product_attention
    return 2 * size**3 / _seconds(lambda: linear(matrix, matrix)), 4 * size**3 / _seconds(
        lambda: attend(heads, heads, heads)
    )


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    """The mean over a while, since a shared processor's fastest moment says little of its pace."""
    work().flatten()[0].item()  # Reading a value waits for a GPU.
    started, times = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _TIMED_SECONDS:
        work().flatten()[0].item()
        times += 1
    return seconds / times
