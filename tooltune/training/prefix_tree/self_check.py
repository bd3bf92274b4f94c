"""The check before training: each fast path is tried against the plain one, and used only if they agree."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tooltune.config import SharingConfig
from tooltune.errors import first_line
from tooltune.inference.cuda import without_cudnn_attention
from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.attention import flash
from tooltune.training.prefix_tree.attention.interface import KERNELS, UnknownArgument
from tooltune.training.prefix_tree.attention.layer import Layer
from tooltune.training.prefix_tree.forward import Forward, LayersSeen, head_logits
from tooltune.training.prefix_tree.micro_batches import MicroBatch, Packer, PaddedPacker, TreePacker
from tooltune.training.prefix_tree.tree import build

log = logging.getLogger(__name__)

_EXACT = 2e-5
# Rounding in 16 bits, and 8-bit outlier scaling, differ from batch to batch.
_ROUNDED = 2e-2
_KNOWN_LAYERS = {"full_attention", "sliding_attention", "conv", "linear_attention"}
# The probe's shared prefix, and a budget at which two of its three branches make one group.
_PROBE_PREFIX = 8
_PROBE_BUDGET = 16


@contextmanager
def _without_noise(model: PreTrainedModel) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), without_cudnn_attention():
            yield
    finally:
        model.train(was_training)


def rope_switch(config: PreTrainedConfig) -> int | None:
    """The length past which LongRoPE turns to other frequencies, for every sequence in the batch."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def head_can_be_chunked(model: PreTrainedModel, sample: Datum) -> bool:
    """Later chunks bypass the model, so it must do nothing to its logits that `head_logits` does not."""
    hidden: list[torch.Tensor] = []
    ids = torch.from_numpy(sample.ids[None, :4]).to(model.device, torch.long)
    with _without_noise(model):
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])):
            logits = model(input_ids=ids, use_cache=False).logits
        return torch.allclose(logits.float(), head_logits(model, hidden[0]), rtol=1e-4, atol=1e-5)


def choose_attention(
    model: PreTrainedModel, sharing: SharingConfig, sample: Datum, longest: int, device: torch.device
) -> str | None:
    """The kernel for prefix trees on `device`, or None if this model must train in padded batches."""
    if not sharing.enabled:
        return None
    reason = _why_config_forbids(model.config, longest)
    if reason is None:
        probe = _Probe(model, sample, longest)
        fast = _fastest(device) if sharing.attention == "auto" else sharing.attention
        # The model is tried where it is. Under FSDP that is the CPU, where only the kernel can be tried on the GPU.
        tried = fast if model.device.type == device.type else "sdpa"
        reason = probe.why_tree_differs(tried)
        layers = [layer for layer in probe.seen.attention if KERNELS[fast].takes(layer, longest)]
        fault = reason or next(filter(None, (_why_kernel_differs(fast, layer, device) for layer in layers)), None)
        if fault is None:
            return fast if layers else "sdpa"
        if reason and tried != "sdpa":
            reason = probe.why_tree_differs("sdpa")
        if reason is None:
            log.warning("The %s attention kernel is not used, because %s. SDPA takes its place.", fast, fault)
            return "sdpa"
    log.warning("This model cannot share prefixes exactly, because %s. It trains in padded batches.", reason)
    return None


def _fastest(device: torch.device) -> str:
    if flash.runs_on(device):
        return "flash"
    return "cpu_flash" if device.type == "cpu" else "sdpa"


def _layer_types(config: PreTrainedConfig) -> list[str]:
    return list(getattr(config.get_text_config(), "layer_types", None) or ())


def _why_config_forbids(config: PreTrainedConfig, longest: int) -> str | None:
    if others := set(_layer_types(config)) - _KNOWN_LAYERS:
        return f"it has {min(others)} layers"
    if (switch := rope_switch(config)) and longest > switch:
        return f"its positions change in a batch that is longer than {switch} tokens"
    return None


class _Probe:
    """A few short sequences, run as plain rows and as a tree that forks both at a prefix and inside a group."""

    def __init__(self, model: PreTrainedModel, sample: Datum, longest: int) -> None:
        self._model = model
        self._rows = _forked(sample)
        self._longest = longest
        self.seen = LayersSeen()
        self._plain = self._log_probs(None, PaddedPacker(2**10, overhead=0))

    def _log_probs(self, attention: str | None, packer: Packer) -> torch.Tensor:
        forward = Forward(self._model, self._model.device, attention, seen=self.seen)
        batches: Sequence[MicroBatch] = packer.split(self._rows, ranks=1)[0]
        found: dict[Datum, torch.Tensor] = {}
        with _without_noise(self._model), forward.active():
            for prediction in forward.walk(batches):
                found |= zip(prediction.rows, prediction.by_row(prediction.log_probs), strict=True)
        return torch.cat([found[row] for row in self._rows])

    def why_tree_differs(self, attention: str) -> str | None:
        model = self._model
        try:
            shared = self._log_probs(attention, TreePacker(_PROBE_BUDGET))
        except UnknownArgument as name:
            return f"its attention takes {name}, which a tree does not implement"
        except Exception as error:  # A model outside the attention interface can fail in any way.
            return f"it fails on a tree ({first_line(error)})"
        if reason := self._why_a_layer_is_missed():
            return reason
        exact = model.dtype == torch.float32 and not getattr(model, "is_loaded_in_8bit", False)
        gap = _gap(shared, self._plain)
        if gap < (_EXACT if exact else _ROUNDED):
            return None
        return f"its loss on a tree differs from plain sequences by {gap:.1e}"

    def _why_a_layer_is_missed(self) -> str | None:
        """These faults could hide in rounding, or in a probe as short as this."""
        kinds = _layer_types(self._model.config)
        forked = {"conv": self.seen.convolved, "linear_attention": self.seen.scanned}
        for number, kind in enumerate(kinds):
            if kind in forked and number not in forked[kind]:
                return f"its {kind} layers cannot hand their state to a branch"
        if not self.seen.attention:
            return "it does not use transformers' attention interface"
        slides = not kinds or "sliding_attention" in kinds
        window = getattr(self._model.config.get_text_config(), "sliding_window", None) if slides else None
        if window and window < self._longest and window not in {layer.window for layer in self.seen.attention}:
            return "it applies its sliding window outside the attention interface"
        return None


def _why_kernel_differs(kernel: str, layer: Layer, device: torch.device) -> str | None:
    """Compares outputs and gradients with SDPA's in fp32, on random states of this layer's shape."""
    if kernel == "sdpa":
        return None
    tree = build(_forked(Datum(np.arange(40), np.ones(40, bool))), past=_PROBE_PREFIX)
    # A window that this small tree can feel, and a scale at which no key drowns the others.
    windowed = replace(layer, window=layer.window and 6)
    layer = replace(windowed if KERNELS[kernel].takes(windowed, len(tree.ends)) else layer, scale=layer.key_size**-0.5)
    generator = torch.Generator().manual_seed(0)
    shapes = [(layer.heads, len(tree.ids)), *2 * [(layer.key_heads, tree.past), (layer.key_heads, len(tree.ids))]]
    states = [torch.randn(1, *shape, layer.key_size, generator=generator).to(device, layer.dtype) for shape in shapes]

    def results(kernel: str, dtype: torch.dtype) -> list[torch.Tensor]:
        inputs = [each.to(dtype, copy=True).requires_grad_() for each in states]
        with torch.enable_grad(), without_cudnn_attention():
            output = KERNELS[kernel](tree, device)(inputs[0], inputs[1:3], inputs[3:], replace(layer, dtype=dtype))
            return [output.detach(), *torch.autograd.grad(output.square().sum(), inputs)]

    wanted = results("sdpa", torch.float32)
    try:
        found = results(kernel, layer.dtype)
    except Exception as error:  # A build or a card without the kernel says so in its own way.
        return f"it fails here ({first_line(error)})"
    for gap in map(_gap, found, wanted):
        if not gap < _ROUNDED:
            return f"it differs from SDPA by {gap:.1e}"
    return None


def _gap(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found - wanted).abs().mean() / wanted.abs().mean())


def _forked(sample: Datum) -> list[Datum]:
    """Three sequences of 17 tokens, of the sample's, that fork after 8. Two of them fork again after 12."""
    ids = np.resize(sample.ids[-40:], 40)
    # Ids that every vocabulary has keep the forks where they are, whatever the sample repeats.
    prefix, fork = ids[:_PROBE_PREFIX], [0, *ids[8:11]]
    endings = [[*fork, 0, *ids[11:15]], [*fork, 1, *ids[15:19]], [1, *ids[19:27]]]
    return [Datum(np.array([*prefix, *ending], ids.dtype), np.arange(17) > 0) for ending in endings]
