"""Opens a run folder: a new one, or an earlier one whose settings and data have not changed."""

import dataclasses
from typing import Any

from tooltune.config import Config, flatten
from tooltune.errors import UsageError
from tooltune.runs import Run
from tooltune.trace import Json

# These change no result. The batch sizes are compared as traces per step, so the number of ranks may change.
_FREE = {
    "output_dir",
    "resume",
    "dry_run",
    "sharing.token_budget",
    "sharing.attention",
    "eval.batch_size",
    "eval.bfcl_dir",
    "trainer.logging_steps",
    "trainer.save_steps",
    "trainer.save_total_limit",
    "trainer.activation_checkpointing",
    "trainer.gradient_checkpointing",
    "trainer.per_device_train_batch_size",
    "trainer.gradient_accumulation_steps",
}


def check_settings(config: Config) -> None:
    if config.resume is None:
        return
    then, now = flatten(Run.open(config.resume).settings()), flatten(dataclasses.asdict(config))
    defaults = flatten(dataclasses.asdict(type(config)()))  # For keys that a later release added.
    then = defaults | then
    if changed := sorted(key for key in (then.keys() | now.keys()) - _FREE if then.get(key) != now.get(key)):
        listed = "; ".join(f"{key} was {then.get(key)} and is now {now.get(key)}" for key in changed)
        raise UsageError(
            f"{config.resume} cannot go on with other settings: {listed}. Restore them, or start a new run."
        )


def open_run(config: Config, **facts: Any) -> Run:
    """On a resume, the facts must be the same as when the run began."""
    if config.resume is None:
        return Run.create(config, **facts)
    run = Run.open(config.resume)
    then, now = _hashes(run.metrics.get("inputs", [])), _hashes(facts["inputs"])
    if changed := sorted(file for file in then.keys() | now.keys() if then.get(file) != now.get(file)):
        raise UsageError(f"{changed[0]} has changed since {config.resume} began. Restore it, or start a new run.")
    for name, value in facts.items():
        if name != "inputs" and run.metrics.get(name) != value:
            raise UsageError(
                f"{config.resume} began with {name.replace('_', ' ')} {run.metrics.get(name)}, which is now {value}. "
                "Restore that, or start a new run."
            )
    return run


def _hashes(inputs: list[Json]) -> dict[str, str]:
    return {file: value for source in inputs for file, value in source["sha256"].items()}
