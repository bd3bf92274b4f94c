"""Tree attention as one variable-length flash call, with no mask and no plan for each shape.

Each branch is a sequence: its own tokens are the queries, and its whole path is the keys. Flash attention aligns the
last query with the last key, so its causal rule is exactly the tree's.
"""

import inspect

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn

from tooltune.training.prefix_tree.attention.layer import Layer, Pieces, joined
from tooltune.training.prefix_tree.tree import Tree

DTYPES = (torch.bfloat16, torch.float16)
_LARGEST_HEAD = 256
TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def _offsets(sizes: list[int], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.cumsum([0, *sizes], dtype=np.int32)).to(device)


class FlashKernel:
    @staticmethod
    def takes(layer: Layer, _longest: int) -> bool:
        sized = layer.key_size == layer.value_size <= _LARGEST_HEAD and layer.key_size % 8 == 0
        return sized and layer.dtype in DTYPES and not layer.softcap and not layer.dropout

    def __init__(self, tree: Tree, device: torch.device) -> None:
        query_sizes = [len(path) - ancestors for path, ancestors in tree.branches]
        key_sizes = [len(path) for path, _ in tree.branches]
        self._offsets = (_offsets(query_sizes, device), _offsets(key_sizes, device))
        self._longest = (max(query_sizes), max(key_sizes))
        paths = np.concatenate([path for path, _ in tree.branches])
        self._paths = torch.from_numpy(paths).to(device) if len(paths) > len(tree.ends) else None

    def __call__(self, query: torch.Tensor, keys: Pieces, values: Pieces, layer: Layer) -> torch.Tensor:
        output = varlen_attn(
            _by_token(query).to(layer.dtype).contiguous(),
            self._along_paths(joined(keys), layer),
            self._along_paths(joined(values), layer),
            *self._offsets,
            *self._longest,
            scale=layer.scale,
            window_size=(layer.window - 1 if layer.window else -1, 0),
            **({"enable_gqa": True} if TAKES_GROUPED_HEADS else {}),  # type: ignore[arg-type]
        )
        assert isinstance(output, torch.Tensor)
        return output[None]

    def _along_paths(self, states: torch.Tensor, layer: Layer) -> torch.Tensor:
        states = _by_token(states)
        if self._paths is not None:
            # In fp32, because the backward pass adds a shared token's gradient up over all its branches.
            states = states.float().index_select(0, self._paths)
        states = states.to(layer.dtype)
        return (states if TAKES_GROUPED_HEADS else layer.for_every_head(states)).contiguous()


def _by_token(states: torch.Tensor) -> torch.Tensor:
    return states.squeeze(0).transpose(0, 1)
