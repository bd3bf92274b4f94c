"""Faster matrix products on a CPU."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import torch


@cache
def prefers_onednn(dtype: torch.dtype) -> bool:
    """torch gives fp32 to MKL, which takes twice oneDNN's time on AMD's processors with AVX-512.

    Chosen by name and not by a timing, so that a run repeats exactly.
    """
    cpu = torch.cpu.get_capabilities()
    needed = {torch.float32: "avx512_f", torch.bfloat16: "avx512_bf16"}.get(dtype, "")
    return "AMD" in cpu.get("cpu_name", "") and cpu.get(needed, False) and onednn_works(dtype)


@cache
def packs_for_decoding(dtype: torch.dtype) -> bool:
    """With only AVX2, oneDNN gains little on large products, but decoding's small ones take half of MKL's time."""
    cpu = torch.cpu.get_capabilities()
    is_amd_avx2 = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx2", False)
    return prefers_onednn(dtype) or (dtype == torch.float32 and is_amd_avx2 and onednn_works(dtype))


def onednn_works(dtype: torch.dtype) -> bool:
    """Its operators are private to torch, and a release may drop or change them."""
    x = torch.tensor([[1, 2], [3, 4]], dtype=dtype)
    try:
        products = (onednn_linear(x, packed(x), None), onednn_linear(x, x, None))
        return torch.equal(packed(x).to_dense(), x) and all(torch.equal(found, x @ x.t()) for found in products)
    except (AttributeError, RuntimeError, TypeError):
        return False


def has_bf16_instructions() -> bool:
    cpu = torch.cpu.get_capabilities()
    return any(cpu.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))


def bf16_is_faster() -> bool:
    """Only where that was measured: with AMX, and on AMD's processors from Zen 4."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16")) or prefers_onednn(torch.bfloat16)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`torch.nn.functional.linear`, for use where no gradient is recorded."""
    if weight.is_cpu and weight.dtype == torch.float32 and prefers_onednn(weight.dtype):
        return onednn_linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def packed(weight: torch.Tensor) -> torch.Tensor:
    """A copy of the weights in oneDNN's layout, which is otherwise made again for each product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32)


@contextmanager
def replaced(forwards: Mapping[torch.nn.Module, Callable[..., torch.Tensor]]) -> Iterator[None]:
    """Gives these layers, and not their classes, another forward pass. One that has a hook of this kind keeps it."""
    free = [layer for layer in forwards if "forward" not in vars(layer)]
    for layer in free:
        layer.forward = forwards[layer]
    try:
        yield
    finally:
        for layer in free:
            del layer.forward
