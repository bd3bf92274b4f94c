"""Chooses the tokens in a pass, and whether to checkpoint activations, from the memory and from the data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from tooltune.training.batches import Updates
from tooltune.training.examples import Encoded
from tooltune.training.memory import Room
from tooltune.training.passes import PaddedPacker, TreePacker

# Passes of this size keep the device busy.
_BUSY_TOKENS = {"cpu": 512, "cuda": 8192}
# What it costs to start a pass, in tokens.
_PASS_TOKENS = {"cpu": 32, "cuda": 1024}
# Running the forward pass twice, beside a backward pass that computes few weight gradients.
_CHECKPOINTING_COST = 1.5
# A smaller budget, which needs less memory, is preferred if it computes at most this much more.
_SLACK = 1.02
_SAMPLED_UPDATES = 16


class Budget(NamedTuple):
    packer: TreePacker | PaddedPacker
    checkpointing: bool


def longest(dataset: Sequence[Encoded]) -> int:
    return max(len(tokens.inputs) for trace in dataset for tokens in trace.sequences)


def first_packer(share: bool, device: torch.device, rope_switch: int | None = None) -> TreePacker | PaddedPacker:
    """The packer with the least budget that suits the device."""
    if share:
        return TreePacker(_BUSY_TOKENS[device.type])
    return PaddedPacker(_BUSY_TOKENS[device.type], _PASS_TOKENS[device.type], rope_switch)


def room_for_pairs(room: Room, longest: int, device: torch.device) -> Room:
    """No more than the two rows that stock DPO holds for one pair, unless the device would idle."""
    most = max(2 * longest, _BUSY_TOKENS[device.type])
    return replace(room, plain=min(room.plain, most), checkpointed=min(room.checkpointed, most))


def choose(updates: Updates, room: Room, tokens: int | None, checkpointing: bool | None) -> Budget:
    """`updates` holds `first_packer`. `tokens` and `checkpointing` are the user's, or None to have them chosen."""
    packer = updates.packer
    assert isinstance(packer, TreePacker | PaddedPacker)
    least = longest(updates.dataset)
    if checkpointing is None and max(least, tokens or 0) > room.plain:
        checkpointing = True
    if tokens:
        return Budget(replace(packer, budget=tokens), bool(checkpointing))
    if isinstance(packer, PaddedPacker):  # Past a busy device, more tokens in a pass save nothing.
        fitting = room.checkpointed if checkpointing else room.plain
        return Budget(replace(packer, budget=min(packer.budget, fitting)), bool(checkpointing))
    packer = replace(packer, ancestor_cost=room.ancestor_cost)
    options = []
    if not checkpointing:
        options += [Budget(replace(packer, budget=size), False) for size in _sizes(packer.budget, room.plain)]
    if checkpointing is not False:
        options += [Budget(replace(packer, budget=size), True) for size in _sizes(packer.budget, room.checkpointed)]
    return _cheapest(options, updates)


def _sizes(least: int, most: int) -> list[int]:
    sizes = []
    while least < most:
        sizes.append(least)
        least *= 2
    return [*sizes, most]


def _cheapest(options: list[Budget], updates: Updates) -> Budget:
    """The first option that costs hardly more than the best, on the run's first updates."""
    sample = updates.order()[:_SAMPLED_UPDATES]
    costs = []
    for option in options:
        packed = replace(updates, packer=option.packer)
        tokens = sum(packed.passes(update).computed_tokens for update in sample)
        costs.append(tokens * (_CHECKPOINTING_COST if option.checkpointing else 1))
    return next(option for option, cost in zip(options, costs, strict=True) if cost <= _SLACK * min(costs))
