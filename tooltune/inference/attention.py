"""Attention for decoding, with one copy of the prefix that a batch's rows share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tooltune.inference.kv_cache import only_full_attention

_NAME = "tooltune_decoding"
# Attention scores held at once. On a CPU they should stay in its cache.
_SCORES = {"cpu": 2**21, "cuda": 2**27}


@contextmanager
def attention_in(model: PreTrainedModel, name: str, attend: Callable[..., Any]) -> Iterator[None]:
    """Makes the model's layers call `attend`, through transformers' attention interface."""
    AttentionInterface.register(name, attend)
    config = model.config.get_text_config()
    before = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = before


def takes_decoding_attention(model: PreTrainedModel) -> bool:
    uses_sdpa = model.config.get_text_config()._attn_implementation == "sdpa"
    return uses_sdpa and only_full_attention(model.config) and model.is_backend_compatible()


def decoding_attention_in(model: PreTrainedModel) -> AbstractContextManager[None]:
    """The model then takes `shared_prefix`: states in the shape of `PrefixCache`'s, which every row attends to."""
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    return attention_in(model, _NAME, _attend)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    shared_prefix: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    # In bf16 on a CPU, SDPA's many small products are slow.
    if shared_prefix is None and not (query.is_cpu and query.dtype == torch.bfloat16 and attention_mask is not None):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    rows, heads, length, size = query.shape
    if attention_mask is None:
        attention_mask = query.new_ones(1, 1, length, key.shape[2], dtype=torch.bool).tril(key.shape[2] - length)
    hidden = ~attention_mask.expand(rows, -1, -1, -1)
    prefix = key.new_empty(2, key.shape[1], 0, size) if shared_prefix is None else shared_prefix[module.layer_idx]
    query = query * (options.get("scaling") or size**-0.5)

    output = query.new_empty(rows, length, heads, value.shape[-1])
    at_once = max(1, _SCORES.get(query.device.type, _SCORES["cpu"]) // (heads * (prefix.shape[2] + key.shape[2])))
    for some in _slices(rows, max(1, at_once // length)):
        for tokens in _slices(length, at_once):
            output[some, tokens] = _with_prefix(
                query[some, :, tokens], key[some], value[some], hidden[some, :, tokens], *prefix
            )
    return output, None


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _with_prefix(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    hidden: torch.Tensor,
    prefix_key: torch.Tensor,
    prefix_value: torch.Tensor,
) -> torch.Tensor:
    """One softmax over the prefix and each row's own keys. All rows' queries meet the prefix in one product."""
    rows, heads, length, size = query.shape
    # Heads that share keys run as one longer query.
    query = query.reshape(rows, key.shape[1], -1, size)
    own = query @ key.transpose(2, 3)
    own.view(rows, heads, length, -1).masked_fill_(hidden, torch.finfo(own.dtype).min)
    shared = query.transpose(0, 1).flatten(1, 2) @ prefix_key.transpose(1, 2)
    weights = torch.cat([shared, own.transpose(0, 1).flatten(1, 2)], -1).softmax(-1)
    on_prefix, on_own = weights.split([shared.shape[-1], own.shape[-1]], -1)
    by_row = (rows, query.shape[2])
    output = on_own.unflatten(1, by_row).transpose(0, 1) @ value
    output += (on_prefix @ prefix_value).unflatten(1, by_row).transpose(0, 1)
    return output.reshape(rows, heads, length, -1).transpose(1, 2)
