"""The check before training: each fast path is tried against the plain one, and used only if they agree."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tooltune.config import SharingConfig
from tooltune.errors import first_line
from tooltune.generation.cuda import without_cudnn_attention
from tooltune.training.attention import flash
from tooltune.training.attention.interface import TreeAttention, UnknownArgument
from tooltune.training.attention.layer import Layer
from tooltune.training.examples import Tokens
from tooltune.training.forward import PassLoss, head_logits
from tooltune.training.tree import build

log = logging.getLogger(__name__)

_EXACT = 2e-5
# Rounding in 16 bits, and 8-bit outlier scaling, differ from batch to batch.
_ROUNDED = 2e-2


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


def head_can_be_chunked(model: PreTrainedModel, sample: Tokens) -> bool:
    """Later chunks bypass the model, so it must do nothing to its logits that `head_logits` does not."""
    hidden: list[torch.Tensor] = []
    ids = torch.from_numpy(sample.ids[None, :4]).to(model.device, torch.long)
    with _without_noise(model):
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])):
            logits = model(input_ids=ids, use_cache=False).logits
        return torch.allclose(logits.float(), head_logits(model, hidden[0]), rtol=1e-4, atol=1e-5)


def leaves_weights_unused(model: PreTrainedModel, sample: Tokens) -> bool:
    """Whether some trained weight gets no gradient. DDP would wait for it for ever, unless it is told."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    model.train()
    with without_cudnn_attention():
        loss = PassLoss(model, model.device)(_forked(sample)).sum()
    return any(gradient is None for gradient in torch.autograd.grad(loss, weights, allow_unused=True))


def choose_attention(
    model: PreTrainedModel, sharing: SharingConfig, sample: Tokens, longest: int, device: torch.device
) -> str | None:
    """The kernel for prefix trees on `device`, or None if this model must train in padded batches."""
    if not sharing.enabled:
        return None
    # The model is tried where it is. Under FSDP that is the CPU, since it is not sharded yet.
    on_tree = PassLoss(model, model.device, "sdpa")
    if reason := _why_config_forbids(model.config, longest) or _why_tree_differs(on_tree, sample, longest):
        log.warning("This model cannot share prefixes exactly, because %s. It trains in padded batches.", reason)
        return None
    if sharing.attention != "auto":
        return sharing.attention
    layers = [layer for layer in on_tree.layers_seen if flash.takes(layer)]
    if not layers or not flash.runs_on(device):
        return "sdpa"
    for layer in layers:
        if reason := _why_flash_differs(layer, device):
            log.warning("Flash attention is not used, because %s. Prefixes are shared through SDPA.", reason)
            return "sdpa"
    return "flash"


def _why_config_forbids(config: PreTrainedConfig, longest: int) -> str | None:
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {min(others)} layers"
    if (switch := rope_switch(config)) and longest > switch:
        return f"its positions change in a batch that is longer than {switch} tokens"
    return None


def _why_tree_differs(on_tree: PassLoss, sample: Tokens, longest: int) -> str | None:
    model = on_tree.model
    sequences = _forked(sample)
    with _without_noise(model):
        plain = torch.cat([PassLoss(model, model.device)([tokens]) for tokens in sequences])
        try:
            with on_tree.active():
                shared = on_tree(sequences)
        except UnknownArgument as name:
            return f"its attention takes {name}, which a tree does not implement"
        except Exception as error:  # A model outside the attention interface can fail in any way.
            return f"it does not take tree attention ({first_line(error)})"
    if not on_tree.layers_seen:
        return "it does not use transformers' attention interface"
    window = _sliding_window(model.config.get_text_config())
    if window and window < longest and window not in {layer.window for layer in on_tree.layers_seen}:
        return "it applies its sliding window outside the attention interface"
    exact = model.dtype == torch.float32 and not getattr(model, "is_loaded_in_8bit", False)
    gap = _gap(shared, plain)
    if gap < (_EXACT if exact else _ROUNDED):
        return None
    return f"its loss on a tree differs from plain sequences by {gap:.1e}"


def _sliding_window(config: PreTrainedConfig) -> int | None:
    kinds = getattr(config, "layer_types", None)
    if kinds and "sliding_attention" not in kinds:
        return None
    return getattr(config, "sliding_window", None)


def _why_flash_differs(layer: Layer, device: torch.device) -> str | None:
    """Compares outputs and gradients with SDPA's in fp32, on random states of this layer's shape."""
    tree = build(_forked(Tokens(np.arange(40), np.ones(40, bool))))
    # A window that this small tree can feel, and a scale at which no key drowns the others.
    layer = replace(layer, window=layer.window and 6, scale=layer.key_size**-0.5)
    generator = torch.Generator().manual_seed(0)
    states = [
        torch.randn(1, heads, len(tree.ids), layer.key_size, generator=generator).to(device, layer.dtype)
        for heads in (layer.heads, layer.key_heads, layer.key_heads)
    ]

    def results(kernel: str, dtype: torch.dtype) -> list[torch.Tensor]:
        query, key, value = (each.to(dtype, copy=True).requires_grad_() for each in states)
        output = TreeAttention(tree, device, kernel)(query, key, value, replace(layer, dtype=dtype))
        return [output.detach(), *torch.autograd.grad(output.square().sum(), (query, key, value))]

    wanted = results("sdpa", torch.float32)
    try:
        found = results("flash", layer.dtype)
    except Exception as error:  # A build or a card without the kernel says so in its own way.
        return f"it fails here ({first_line(error)})"
    for gap in map(_gap, found, wanted):
        if not gap < _ROUNDED:
            return f"it differs from SDPA by {gap:.1e}"
    return None


def _gap(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found - wanted).abs().mean() / wanted.abs().mean())


def _forked(sample: Tokens) -> list[Tokens]:
    """Two short sequences that fork after a few tokens, in tree order."""
    ids = np.resize(sample.ids[-40:], 40)
    labelled = np.arange(24) > 0
    pair = [Tokens(ids[:24], labelled), Tokens(np.concatenate([ids[:8], ids[24:]]), labelled)]
    return sorted(pair, key=lambda tokens: tokens.inputs.tobytes())
