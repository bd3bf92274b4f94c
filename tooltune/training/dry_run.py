"""`dry_run=true`: what a run would do, and what would stop it, with no weights loaded."""

import logging
import math
from collections.abc import Sequence

import torch

from tooltune.config import SharingConfig
from tooltune.reporting import tables
from tooltune.training import lora
from tooltune.training.data.batching import Updates
from tooltune.training.data.datum import Example
from tooltune.training.data.preview import labelled_text
from tooltune.training.job import Setup
from tooltune.training.prefix_tree.plan import BUSY_TOKENS, packer_for

log = logging.getLogger(__name__)


def likely_updates(
    dataset: Sequence[Example], traces_per_update: int, seed: int, sharing: SharingConfig, device: torch.device
) -> Updates:
    """The updates of a run in one process, on a model that can share prefixes."""
    packer = packer_for(sharing.enabled, device, sharing.token_budget or BUSY_TOKENS[device.type])
    return Updates(list(dataset), traces_per_update, seed, packer, group=sharing.group)


def show_dry_run(setup: Setup, dataset: Sequence[Example], traces_per_update: int) -> None:
    args = setup.args
    device = setup.device
    updates = likely_updates(dataset, traces_per_update, args.seed, setup.sharing, device)
    total = args.max_steps if args.max_steps > 0 else math.ceil(len(updates) * args.num_train_epochs)
    computed = sum(step["update"].computed_tokens for step in updates)
    for tokens in dataset[0].datums[0].rows:
        tables.console().print(labelled_text(tokens, setup.tokenizer), soft_wrap=True)
    print(f"\n{total} steps of {traces_per_update} traces on {device.type}; {computed:,} tokens computed in an epoch.")
    lora.check_fit(setup)
    if args.warmup_steps >= total:
        log.warning(
            "The warm-up of %d steps is not shorter than the run. Lower trainer.warmup_steps.", args.warmup_steps
        )
    print("Nothing was found that would stop this run.")
