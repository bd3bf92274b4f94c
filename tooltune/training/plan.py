"""Decides how a model is trained on its data: the attention, the head, the size of a pass and checkpointing."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedModel, TrainingArguments

from tooltune.config import SharingConfig
from tooltune.generation.cuda import shards_weights
from tooltune.ranks import Ranks
from tooltune.training import budget, check, memory
from tooltune.training.batches import Updates
from tooltune.training.examples import Encoded, Pair
from tooltune.training.forward import PassLoss

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    loss: PassLoss
    updates: Updates
    budget: budget.Budget
    has_unused_weights: bool


def make_plan(
    model: PreTrainedModel,
    args: TrainingArguments,
    dataset: Sequence[Encoded],
    sharing: SharingConfig,
    ranks: Ranks,
    checkpointing: bool | None,
) -> Plan:
    """Every rank gets the same plan. Rank 0 runs the checks, since under FSDP it alone may hold the weights."""
    sample = dataset[0].sequences[0]
    longest = budget.longest(dataset)
    loss = PassLoss(
        model,
        args.device,
        attention=ranks.once(lambda: check.choose_attention(model, sharing, sample, longest, args.device)),
        chunked=ranks.once(lambda: check.head_can_be_chunked(model, sample)),
    )
    shards = ranks.size if shards_weights() else 1
    rooms = ranks.gather(ranks.each(lambda: memory.estimate_room(loss, longest, shards)))
    room = min(rooms, key=lambda room: room.plain)
    if isinstance(sample, Pair):
        room = budget.room_for_pairs(room, longest, args.device)
    packer = budget.first_packer(loss.attention is not None, args.device, check.rope_switch(model.config))
    traces = args.per_device_train_batch_size * ranks.size
    updates = Updates(dataset, traces, args.seed, packer, ranks.size, sharing.group)
    chosen = budget.choose(updates, room, sharing.token_budget, checkpointing)
    if chosen.checkpointing and checkpointing is None:
        log.info("Checkpointing activations: about %d tokens fit in memory without it.", room.plain)
    uses_ddp = ranks.size > 1 and not shards_weights()
    unused = uses_ddp and ranks.once(lambda: check.leaves_weights_unused(model, sample))
    return Plan(loss, replace(updates, packer=chosen.packer), chosen, unused)
