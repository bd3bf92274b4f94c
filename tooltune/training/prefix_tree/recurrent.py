"""Short convolutions and gated delta rules on a prefix tree, for hybrid models such as LFM2 and Qwen3.5.

transformers has no interface for these layers, as it has for attention. But their modules call two functions by name,
and pass the model's keyword arguments on to them. While training, those two are replaced.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from tooltune.training.prefix_tree.states import Handover
from tooltune.training.prefix_tree.tree import Tree

# The delta rule pads a sequence to a multiple of this, so segments that round alike run as one batch at no cost.
_CHUNK = 64

DeltaRule = Callable[..., tuple[torch.Tensor, torch.Tensor]]


class TreeRecurrence:
    """One tree's layout for such layers. `convolved` and `scanned` collect the layers that have used it."""

    def __init__(self, tree: Tree, handover: Handover, device: torch.device) -> None:
        self._tree = tree
        self._handover = handover
        self._device = device
        self._taps: dict[int, list[torch.Tensor]] = {}
        # The delta rule is not told its layer. It follows that layer's convolution, which is.
        self._layer = -1
        self.convolved: set[int] = set()
        self.scanned: set[int] = set()

    def convolve(
        self,
        _stock: object,
        conv: torch.nn.Conv1d,
        inputs: torch.Tensor,
        _cache: None,
        layer: int,
        activation: str | None = None,
        **_: object,
    ) -> torch.Tensor:
        """A causal depthwise convolution over each token's ancestors. In and out are (1, channels, tokens)."""
        self._layer = layer
        self.convolved.add(layer)
        own = inputs[0].t()
        reach = conv.kernel_size[0] - 1
        window = self._handover.last((layer, "window"))
        padded = pad(own, (0, 0, reach, 0)) if window is None else torch.cat([window, own])
        self._handover.keep((layer, "window"), padded[len(own) :].clone())
        weights = conv.weight[:, 0].t().flip(0).float().contiguous()
        output = own * weights[0]
        for weight, tap in zip(weights[1:], self._ancestors(reach), strict=True):
            output = torch.addcmul(output, padded.index_select(0, tap), weight)
        if conv.bias is not None:
            output = output + conv.bias
        if activation:
            output = ACT2FN[activation](output)
        return output.to(inputs.dtype).t()[None]

    def _ancestors(self, reach: int) -> list[torch.Tensor]:
        """Each token's parent, its grandparent and so on, as places in the tokens with a window before them."""
        if reach not in self._taps:
            tree = self._tree
            parents = np.concatenate([np.arange(reach) - 1, tree.parents[tree.past :] - tree.past + reach])
            places = np.arange(reach, len(parents))
            self._taps[reach] = []
            for _ in range(reach):
                places = parents[places]
                self._taps[reach].append(torch.from_numpy(places).to(self._device))
        return self._taps[reach]

    def scan(
        self,
        stock: DeltaRule,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        g: torch.Tensor,
        beta: torch.Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: object,
    ) -> tuple[torch.Tensor, None]:
        """The model's own gated delta rule, with each segment starting from the state that its parent ended in."""
        self.scanned.add(self._layer)
        before = self._handover.last((self._layer, "state"))
        empty = value.new_zeros(value.shape[2], key.shape[3], value.shape[3], dtype=torch.float32)
        states = {-1: empty if before is None else before[0]}
        # Padding is one more token, of zeros. With no decay and no write, it leaves the state as it is.
        inputs = [torch.cat([each[0], torch.zeros_like(each[0, :1])]) for each in (query, key, value, g, beta)]
        batches, order = self._segment_batches
        outputs = []
        for numbers, places in batches:
            q, k, v, decay, rate = (each.index_select(0, places).unflatten(0, (len(numbers), -1)) for each in inputs)
            output, final = stock(
                q,
                k,
                v,
                g=decay,
                beta=rate,
                initial_state=torch.stack([states[self._tree.segments[number].parent] for number in numbers]),
                output_final_state=True,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            )
            states |= zip(numbers, final.unbind(), strict=True)
            outputs.append(output.flatten(0, 1))
        self._handover.keep((self._layer, "state"), final)  # A prefix is a single segment.
        return torch.cat(outputs).index_select(0, order)[None], None

    @cached_property
    def _segment_batches(self) -> tuple[list[tuple[list[int], torch.Tensor]], torch.Tensor]:
        """Segments of one depth and about one length, with their tokens' places; and each token's place among those."""
        segments = self._tree.segments
        padding = len(self._tree.ids)
        depths = {-1: 0}
        alike = defaultdict(list)
        for number, (start, stop, parent) in enumerate(segments):
            depths[number] = depths[parent] + 1
            alike[depths[number], (stop - start - 1) // _CHUNK].append(number)
        batches = []
        for _, numbers in sorted(alike.items()):
            starts, stops, _ = np.array([segments[number] for number in numbers]).T[:, :, None]
            places = starts + np.arange((stops - starts).max())
            batches.append((numbers, np.where(places < stops, places, padding).ravel()))
        order = np.concatenate([places for _, places in batches]).argsort()[:padding]
        on_device = [(numbers, torch.from_numpy(places).to(self._device)) for numbers, places in batches]
        return on_device, torch.from_numpy(order).to(self._device)


_REPLACED: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": TreeRecurrence.convolve,
    "torch_chunk_gated_delta_rule": TreeRecurrence.scan,
}


def _dispatch(
    stock: Callable[..., Any],
    ours: Callable[..., Any],
    *arguments: object,
    tree_recurrence: TreeRecurrence | None = None,
    **options: object,
) -> Any:
    if tree_recurrence is None:  # Another model of the same family.
        return stock(*arguments, **options)
    return ours(tree_recurrence, stock, *arguments, **options)


@contextmanager
def tree_recurrence_in(model: PreTrainedModel) -> Iterator[None]:
    """Keep it open through the backward pass, in which checkpointed layers run again."""
    with ExitStack() as undo:
        for source in {sys.modules[type(layer).__module__] for layer in model.modules()}:
            for name in _REPLACED.keys() & vars(source).keys():
                undo.callback(setattr, source, name, stock := getattr(source, name))
                setattr(source, name, partial(_dispatch, stock, _REPLACED[name]))
        yield
