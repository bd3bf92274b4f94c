"""`dry_run=true`: what a run would do, and what would stop it, with no weights loaded."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from tooltune.config import SharingConfig
from tooltune.reporting import tables
from tooltune.training import budget, lora
from tooltune.training.batches import Updates
from tooltune.training.examples import Encoded, rows_of
from tooltune.training.job import Setup
from tooltune.training.memory import Room
from tooltune.training.preview import labelled_text

log = logging.getLogger(__name__)

_AMPLE = Room(plain=2**20, checkpointed=2**20)


def likely_updates(
    dataset: Sequence[Encoded], traces_per_update: int, seed: int, sharing: SharingConfig, device: torch.device
) -> Updates:
    """The updates of a run that has all the memory that it wants."""
    packer = budget.first_packer(sharing.enabled, device)
    updates = Updates(dataset, traces_per_update, seed, packer, group=sharing.group)
    return replace(updates, packer=budget.choose(updates, _AMPLE, sharing.token_budget, False).packer)


def show_dry_run(setup: Setup, dataset: Sequence[Encoded], traces_per_update: int) -> None:
    args = setup.args
    device = setup.device
    updates = likely_updates(dataset, traces_per_update, args.seed, setup.sharing, device)
    total = args.max_steps if args.max_steps > 0 else math.ceil(len(updates) * args.num_train_epochs)
    computed = sum(updates.passes(update).computed_tokens for update in updates.order())
    for tokens in rows_of(dataset[0].sequences[:1]):
        tables.console().print(labelled_text(tokens, setup.tokenizer), soft_wrap=True)
    print(
        f"\n{total} steps of {traces_per_update} traces on {device.type}; "
        f"{computed:,} tokens computed in an epoch, if memory allows."
    )
    lora.check_fit(setup)
    if args.warmup_steps >= total:
        log.warning(
            "The warm-up of %d steps is not shorter than the run. Lower trainer.warmup_steps.", args.warmup_steps
        )
    print("Nothing was found that would stop this run.")
