"""Decides how a model runs on its data: the attention, the head, the size of a group and checkpointing."""

import logging
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from tooltune.config import SharingConfig
from tooltune.inference.cuda import shards_weights
from tooltune.ranks import Ranks
from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree import memory, self_check
from tooltune.training.prefix_tree.forward import Forward
from tooltune.training.prefix_tree.memory import TokenCapacity
from tooltune.training.prefix_tree.micro_batches import Packer, PaddedPacker, TreePacker

log = logging.getLogger(__name__)

# Micro-batches of this size keep the device busy.
BUSY_TOKENS = {"cpu": 512, "cuda": 8192}
# What it costs to start a micro-batch, in tokens.
_OVERHEAD = {"cpu": 32, "cuda": 1024}


@dataclass(frozen=True)
class ComputePlan:
    forward: Forward
    packer: Packer
    checkpointing: bool


def packer_for(
    shares: bool, device: torch.device, budget: int, ancestor_cost: float = 0.0, rope_switch: int | None = None
) -> Packer:
    if shares:
        return TreePacker(budget, _OVERHEAD[device.type], ancestor_cost)
    return PaddedPacker(budget, _OVERHEAD[device.type], rope_switch)


def checked_forward(
    model: PreTrainedModel, sharing: SharingConfig, sample: Datum, longest: int, device: torch.device, ranks: Ranks
) -> Forward:
    """Rank 0 runs the self-check, since under FSDP it alone may hold the weights."""
    attention = ranks.once(lambda: self_check.choose_attention(model, sharing, sample, longest, device))
    return Forward(model, device, attention, chunked=ranks.once(lambda: self_check.head_can_be_chunked(model, sample)))


def make_plan(
    forward: Forward, sharing: SharingConfig, longest: int, ranks: Ranks, checkpointing: bool | None
) -> ComputePlan:
    """The same for every rank. `checkpointing` is the user's choice, or None to have it chosen."""
    shards = ranks.size if shards_weights() else 1
    estimates = ranks.gather(ranks.each(lambda: memory.estimate_capacity(forward, longest, shards)))
    capacity = min(estimates, key=lambda capacity: capacity.plain)
    shares = forward.attention is not None
    budget, checkpoints = group_size(capacity, longest, forward.device, shares, sharing.token_budget, checkpointing)
    if checkpoints and checkpointing is None:
        log.info("Checkpointing activations: about %d tokens fit in memory without it.", capacity.plain)
    switch = self_check.rope_switch(forward.model.config)
    return ComputePlan(forward, packer_for(shares, forward.device, budget, capacity.ancestor_cost, switch), checkpoints)


def group_size(
    capacity: TokenCapacity,
    longest: int,
    device: torch.device,
    shares: bool,
    budget: int | None = None,
    checkpointing: bool | None = None,
) -> tuple[int, bool]:
    """The tokens in a group, and whether to checkpoint activations. What the user has set is kept."""
    prefix = longest if shares else 0  # It stays in memory beside the group.
    least = _OVERHEAD[device.type]
    if checkpointing is None:
        checkpointing = max(longest, prefix + (budget or least)) > capacity.plain
    fitting = (capacity.checkpointed if checkpointing else capacity.plain) - prefix
    # On a GPU a larger tree saves whole micro-batches. On a CPU it is slower for each token.
    useful = fitting if shares and device.type == "cuda" else BUSY_TOKENS[device.type]
    return budget or max(least, min(useful, fitting)), checkpointing
