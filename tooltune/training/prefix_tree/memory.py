"""Estimates how many tokens' activations fit in memory."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.forward import Forward
from tooltune.training.prefix_tree.micro_batches import MicroBatch

# The estimates are rough, and logits and the backward pass need room too.
_USABLE_SHARE = 2 / 3
# Gradients and Adam's two moments, in fp32.
_BYTES_PER_TRAINED_WEIGHT = 12
_PROBE_TOKENS = 64


@dataclass(frozen=True)
class TokenCapacity:
    """The tokens that fit in memory at once, without and with activation checkpointing."""

    plain: int
    checkpointed: int
    # The keys and values that a branch copies from one ancestor, as a share of a token's activations.
    ancestor_cost: float = 0.0


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_by_torch
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")  # A container sees its host's memory.
    if limit.exists() and limit.read_text().strip().isdigit():
        free = min(free, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def estimate_capacity(forward: Forward, longest: int, shards: int = 1) -> TokenCapacity:
    """`shards` is the number of ranks among which FSDP will split the weights."""
    model = forward.model
    config = model.config.get_text_config()
    # Norms and LoRA keep some values in fp32, even beside 16-bit weights.
    value_bytes = max(model.dtype.itemsize, 3)
    layer_bytes = values_in_a_layer(config) * value_bytes
    may_be_recurrent = forward.attention is None or "linear_attention" in (getattr(config, "layer_types", None) or ())
    if may_be_recurrent and model.device == forward.device:  # Such layers keep far more than their width suggests.
        layer_bytes = max(layer_bytes, _measured_token_bytes(forward, longest) // config.num_hidden_layers)
    if forward.attention is None and config._attn_implementation == "eager":  # It keeps every score, twice.
        layer_bytes += 2 * getattr(config, "num_attention_heads", 0) * longest * value_bytes
    copied_bytes = 0 if forward.attention == "cpu_flash" else 2 * config.hidden_size * model.dtype.itemsize
    usable = max(0, _free_in_training(model, forward.device, shards)) * _USABLE_SHARE
    # Checkpointing keeps each layer's input, and one layer's activations with their gradients.
    checkpointed_bytes = config.num_hidden_layers * config.hidden_size * value_bytes + 2 * layer_bytes
    return TokenCapacity(
        plain=int(usable / (layer_bytes * config.num_hidden_layers)),
        checkpointed=int(usable / checkpointed_bytes),
        ancestor_cost=copied_bytes / layer_bytes,
    )


def values_in_a_layer(config: PreTrainedConfig) -> int:
    """The activations that one token keeps for the backward pass."""
    experts = getattr(config, "num_experts_per_tok", None) or 1
    return 12 * config.hidden_size + experts * (2 * config.hidden_size + 5 * _inner_size(config))


def weights_in_a_layer(config: PreTrainedConfig, experts: int) -> int:
    """Roughly, with so many experts counted."""
    return 3 * config.hidden_size * (config.hidden_size + experts * _inner_size(config))


def _inner_size(config: PreTrainedConfig) -> int:
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    return inner if isinstance(inner, int) else 4 * config.hidden_size


def _measured_token_bytes(forward: Forward, longest: int) -> int:
    """What a short forward pass keeps for its backward pass, for each token."""
    length = min(_PROBE_TOKENS, longest)
    weights = {weight.untyped_storage().data_ptr() for weight in forward.model.parameters()}
    kept: dict[int, torch.Tensor] = {}

    def keep(tensor: torch.Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    probe = Datum(np.zeros(length + 1, np.int32), np.arange(length + 1) == length)
    forward.model.train()
    with forward.active(), torch.autograd.graph.saved_tensors_hooks(keep, lambda packed: packed):
        next(forward.walk([MicroBatch([probe], length, datums=[probe])]))
    return sum(tensor.untyped_storage().nbytes() for place, tensor in kept.items() if place not in weights) // length


def _free_in_training(model: PreTrainedModel, device: torch.device, shards: int) -> int:
    needed = _BYTES_PER_TRAINED_WEIGHT * model.num_parameters(only_trainable=True) // shards
    if model.device != device:
        # This rank's shard is still to come. Beside it stand the embeddings, the head and two layers, gathered.
        weights = model.get_memory_footprint()
        layer = weights // model.config.get_text_config().num_hidden_layers
        needed += weights // shards + 2 * layer + 2 * model.get_input_embeddings().weight.nbytes
    return free_bytes(device) - needed
