"""Faster matrix products and attention on a CPU."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_ATTENTION = "tooltune_folded"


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
    layer = torch.nn.utils.skip_init(torch.nn.Linear, 2, 2, bias=False, dtype=dtype)
    x = torch.tensor([[1, 2], [3, 4]], dtype=dtype)
    layer.weight.data = x
    try:
        return all(torch.equal(found, x @ x.t()) for found in (packed(layer)(x), _by_onednn(x, x, None)))
    except (AttributeError, RuntimeError, TypeError):
        return False


def has_bf16_instructions() -> bool:
    cpu = torch.cpu.get_capabilities()
    return any(cpu.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))


def _by_onednn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`torch.nn.functional.linear`, for use where no gradient is recorded."""
    if weight.is_cpu and weight.dtype == torch.float32 and prefers_onednn(weight.dtype):
        return _by_onednn(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def packed(layer: torch.nn.Linear) -> Callable[[torch.Tensor], torch.Tensor]:
    """The layer over a copy of its weights in oneDNN's layout, which is otherwise made again for each product."""
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
    return partial(_by_onednn, weight=weight, bias=None if layer.bias is None else layer.bias.detach())


@contextmanager
def replaced(forwards: Mapping[torch.nn.Module, Callable[..., torch.Tensor]]) -> Iterator[None]:
    """Gives these layers, and not their classes, another forward pass. One that has a hook of this kind keeps it."""
    free = {layer: forward for layer, forward in forwards.items() if "forward" not in vars(layer)}
    for layer, forward in free.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer in free:
            del layer.forward


def _folded(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **options: Any
) -> tuple[torch.Tensor, None]:
    """Runs the heads that share keys as one longer query. In bf16, SDPA's many small products are slow."""
    batch, heads, length, size = query.shape
    plain = mask is not None and mask.dtype == torch.bool and mask.shape[1] == 1
    if options.get("position_bias") is not None or not (plain or (mask is None and length == 1)):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    scale = options.get("scaling") or size**-0.5
    query = query.reshape(batch, key.shape[1], -1, size)
    if mask is None or length == 1:
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    else:
        scores = (query @ key.transpose(2, 3)).mul_(scale)
        scores.view(batch, heads, length, -1).masked_fill_(~mask, torch.finfo(scores.dtype).min)
        output = scores.softmax(-1).to(value.dtype) @ value
    return output.reshape(batch, heads, length, -1).transpose(1, 2).contiguous(), None


@contextmanager
def folded_attention(model: Any) -> Iterator[None]:
    AttentionInterface.register(_ATTENTION, _folded)
    AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    config = model.config.get_text_config()
    before = config._attn_implementation
    config._attn_implementation = _ATTENTION if before == "sdpa" and model.is_backend_compatible() else before
    try:
        yield
    finally:
        config._attn_implementation = before
