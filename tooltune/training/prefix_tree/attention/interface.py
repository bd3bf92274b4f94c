"""Puts tree attention into a model, through transformers' attention interface."""

from contextlib import AbstractContextManager
from functools import cached_property

import torch
from transformers import PreTrainedModel

from tooltune.inference.attention import attention_in
from tooltune.training.prefix_tree.attention.cpu_flash import CpuFlashKernel
from tooltune.training.prefix_tree.attention.flash import FlashKernel
from tooltune.training.prefix_tree.attention.flex import FlexKernel
from tooltune.training.prefix_tree.attention.layer import Layer, Pieces
from tooltune.training.prefix_tree.attention.sdpa import SdpaKernel
from tooltune.training.prefix_tree.states import Handover
from tooltune.training.prefix_tree.tree import Tree

KERNELS: dict[str, type[CpuFlashKernel | FlashKernel | FlexKernel | SdpaKernel]] = {
    "cpu_flash": CpuFlashKernel,
    "flash": FlashKernel,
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
    "tree_recurrence",
    "use_cache",
}


class UnknownArgument(Exception):
    """A layer asks for something that tree attention does not do. The message is the argument's name."""


class TreeAttention:
    """One tree's layout, made once and handed to every layer. `layers` collects what they asked for."""

    def __init__(self, tree: Tree, handover: Handover, device: torch.device, kernel: str) -> None:
        self._tree = tree
        self._longest = max(len(branch.path) for branch in tree.branches)
        self._device = device
        self._kernel = KERNELS[kernel](tree, device)
        self.handover = handover
        self.layers: set[Layer] = set()

    @cached_property
    def _fallback(self) -> SdpaKernel:
        return SdpaKernel(self._tree, self._device)

    def __call__(self, query: torch.Tensor, keys: Pieces, values: Pieces, layer: Layer) -> torch.Tensor:
        self.layers.add(layer)
        kernel = self._kernel if self._kernel.takes(layer, self._longest) else self._fallback
        return kernel(query, keys, values, layer)


def _attend(
    module: torch.nn.Module,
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
    keys = tree_attention.handover.along_path((module, "keys"), key)
    values = tree_attention.handover.along_path((module, "values"), value.to(layer.dtype))
    return tree_attention(query, keys, values, layer), None


def tree_attention_in(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Keep it open through the backward pass, in which checkpointed layers run again."""
    return attention_in(model, "tooltune_tree", _attend)
