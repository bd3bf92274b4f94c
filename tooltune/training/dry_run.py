"""`dry_run=true`: what a run would do, and what would stop it, with no weights loaded."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from tooltune.reporting import tables
from tooltune.training import budget, lora
from tooltune.training.batches import Updates
from tooltune.training.examples import Encoded, rows_of
from tooltune.training.job import Setup
from tooltune.training.memory import Room
from tooltune.training.preview import labelled_text

log = logging.getLogger(__name__)

_AMPLE = Room(plain=2**20, checkpointed=2**20)


def show_dry_run(setup: Setup, dataset: Sequence[Encoded], traces_per_update: int) -> None:
    args = setup.args
    device = setup.device
    packer = budget.first_packer(setup.sharing.enabled, device)
    updates = Updates(dataset, traces_per_update, args.seed, packer, group=setup.sharing.group)
    updates = replace(updates, packer=budget.choose(updates, _AMPLE, setup.sharing.token_budget, False).packer)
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
