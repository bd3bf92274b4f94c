"""`dry_run=true`: what a run would do, and what would stop it, with no weights loaded."""

import logging

from tooltune.reporting import tables
from tooltune.store.records import Schedule
from tooltune.training import lora
from tooltune.training.data.batching import Updates
from tooltune.training.data.preview import labelled_text
from tooltune.training.job import Setup

log = logging.getLogger(__name__)


def show_dry_run(setup: Setup, updates: Updates, schedule: Schedule, estimate: str) -> None:
    computed = sum(step["update"].computed_tokens for step in updates)
    for tokens in updates.dataset[0].datums[0].rows:
        tables.console().print(labelled_text(tokens, setup.tokenizer), soft_wrap=True)
    print(f"\n{estimate}\n{computed:,} tokens of your data are computed in an epoch.")
    lora.check_fit(setup)
    if (warmup := setup.args.warmup_steps) >= schedule.updates:
        log.warning("The warm-up of %d steps is not shorter than the run. Lower trainer.warmup_steps.", warmup)
    print("Nothing was found that would stop this run.")
