"""Puts tree attention into a model, through transformers' attention interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from transformers import AttentionInterface, PreTrainedModel

from tooltune.training.attention import flash
from tooltune.training.attention.flex import FlexKernel
from tooltune.training.attention.layer import Layer
from tooltune.training.attention.sdpa import SdpaKernel
from tooltune.training.tree import Tree

_NAME = "tooltune_tree"
_KERNELS: dict[str, type[flash.FlashKernel | FlexKernel | SdpaKernel]] = {
    "flash": flash.FlashKernel,
    "flex": FlexKernel,
    "sdpa": SdpaKernel,
}
# Models hand these down to attention, which has no use for them. Any other argument would change the result.
_WITHOUT_EFFECT = {
    "cache_position",
    "is_causal",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}


class UnknownArgument(Exception):
    """A layer asks for something that tree attention does not do. The message is the argument's name."""


class TreeAttention:
    """One tree's layout, made once and handed to every layer. `layers` collects what they asked for."""

    def __init__(self, tree: Tree, device: torch.device, kernel: str) -> None:
        self._tree = tree
        self._device = device
        self._kernel = _KERNELS[kernel](tree, device)
        self.layers: set[Layer] = set()

    @cached_property
    def _fallback(self) -> SdpaKernel:
        return SdpaKernel(self._tree, self._device)

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layer: Layer) -> torch.Tensor:
        self.layers.add(layer)
        if isinstance(self._kernel, flash.FlashKernel) and not flash.takes(layer):
            return self._fallback(query, key, value, layer)
        return self._kernel(query, key, value, layer)


def _attend(
    _module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    tree_attention: TreeAttention,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    for name, given in (others | {"attention_mask": attention_mask}).items():
        if given is not None and name not in _WITHOUT_EFFECT:
            raise UnknownArgument(name)
    if others.get("is_causal") is False:
        raise UnknownArgument("is_causal")
    # Under autocast, attention runs in its precision, whatever that of the model.
    device = value.device.type
    mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    layer = Layer(
        heads=query.shape[1],
        key_heads=key.shape[1],
        key_size=key.shape[-1],
        value_size=value.shape[-1],
        dtype=torch.get_autocast_dtype(device) if mixed else value.dtype,
        scale=scaling or query.shape[-1] ** -0.5,
        window=sliding_window,
        softcap=softcap,
        dropout=dropout,
    )
    return tree_attention(query, key, value.to(layer.dtype), layer), None


@contextmanager
def tree_attention_in(model: PreTrainedModel) -> Iterator[None]:
    """Keep it open through the backward pass, in which checkpointed layers run again."""
    AttentionInterface.register(_NAME, _attend)
    config = model.config.get_text_config()
    before = config._attn_implementation
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = before
