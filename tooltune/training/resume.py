"""Opens a run folder: a new one, or an earlier one whose settings and data have not changed."""

import logging
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from tooltune.config import AUTO, C, Config, flatten
from tooltune.data_prep.audit import EDITION
from tooltune.data_prep.pipeline import TODAYS_RULES, ReadingRules
from tooltune.data_prep.sources import Source
from tooltune.errors import UsageError
from tooltune.legacy.defaults import with_former_defaults
from tooltune.legacy.reading import FIRST_RULES, as_begun
from tooltune.store.records import RunRecord, Schedule
from tooltune.store.runs import Claim, Run, is_run, read_settings, refuse_used
from tooltune.trace import Json
from tooltune.training import kept_rows
from tooltune.utils.files import file_digest

log = logging.getLogger(__name__)

# These change no result. The batch sizes are compared as traces per step, so the number of ranks may change.
_FREE = {
    "output_dir",
    "resume",
    "dry_run",
    "sharing.token_budget",
    "sharing.attention",
    "model.hub_kernels",
    "eval.batch_size",
    "eval.bfcl_dir",
    "eval.tool_timeout",
    "eval.retention",
    "trainer.logging_steps",
    "trainer.save_steps",
    "trainer.save_total_limit",
    "trainer.activation_checkpointing",
    "trainer.per_device_train_batch_size",
    "trainer.gradient_accumulation_steps",
}
_FIXED_FACTS = ("model", "target", "traces_per_step", "token_hash")


@contextmanager
def where_it_began(config: C) -> Iterator[C]:
    """On a resume, works in the directory that the run's relative paths start from. Gives the config to use there."""
    if config.resume is None or not is_run(config.resume):
        yield config
        return
    run = Run.open(config.resume)
    config = kept_rows.read_from_run(config, run.path)
    settings = read_settings(run.path)
    directory = _first_directory(run, settings)
    if directory == Path.cwd():
        yield config
        return
    log.info("The run's relative paths are read from %s.", directory)
    # Paths that were typed just now are relative to where the user stands.
    config = replace(config, resume=str(run.path.resolve()))
    if config.eval.bfcl_dir and config.eval.bfcl_dir != settings["eval"]["bfcl_dir"]:
        bfcl_dir = Path(config.eval.bfcl_dir).expanduser().resolve()
        config = replace(config, eval=replace(config.eval, bfcl_dir=str(bfcl_dir)))
    with chdir(directory):
        yield config


def _first_directory(run: Run, settings: Json) -> Path:
    """The recorded one, unless the project has moved since. Then it is the one that holds the run's inputs."""
    known = [run.record.started_in, _above_output(run.path, settings["output_dir"]), Path.cwd()]
    candidates = list(dict.fromkeys(Path(each) for each in known if each and Path(each).is_dir()))
    if len(candidates) == 1:
        return candidates[0]
    relative = {file: sha256 for file, sha256 in _hashes(run.record).items() if not Path(file).is_absolute()}

    def evidence(directory: Path) -> tuple[int, int, bool]:
        present = [file for file in relative if (directory / file).is_file()]
        unchanged = [file for file in present if file_digest(directory / file) == relative[file]]
        return len(unchanged), len(present), (directory / settings["model"]["name"]).is_dir()

    return max(candidates, key=evidence)


def _above_output(folder: Path, output_dir: str) -> Path | None:
    """The directory from which a relative output_dir leads to this folder. It moves with the project."""
    parts = Path(output_dir).parts
    whole = folder.resolve()
    if not parts or Path(output_dir).is_absolute() or whole.parts[-len(parts) :] != parts:
        return None
    return whole.parents[len(parts) - 1]


def check_folder(config: Config, claim: Claim) -> None:
    """A new run needs a free folder. A resumed one needs its own to itself, and the settings that it began with."""
    if config.resume is None:
        refuse_used(config.output_dir)
        return
    # For keys that a later release added.
    defaults = flatten(asdict(with_former_defaults(type(config)(), config.resume, ())))
    then = defaults | flatten(kept_rows.by_name(read_settings(config.resume)))
    now = flatten(kept_rows.by_name(asdict(config)))
    if changed := sorted(key for key in (then.keys() | now.keys()) - _FREE if then.get(key) != now.get(key)):
        listed = "; ".join(f"{key} was {then.get(key)} and is now {now.get(key)}" for key in changed)
        raise UsageError(
            f"{config.resume} cannot go on with other settings: {listed}. Restore them, or start a new run."
        )
    _take(claim, Path(config.resume).expanduser())


def stored_schedule(config: Config) -> Schedule | None:
    """A resumed run keeps the length that it was given, however `auto` would choose today."""
    return Run.open(config.resume).record.schedule if config.resume and is_run(config.resume) else None


def stored_traces_per_update(config: Config) -> int | None:
    """A resumed run keeps the batch that `auto` gave it, on any number of ranks."""
    if config.resume and is_run(config.resume) and config.trainer["per_device_train_batch_size"] == AUTO:
        return Run.open(config.resume).record.traces_per_step
    return None


def reading_rules(template_edition: int) -> ReadingRules:
    return FIRST_RULES if template_edition == 1 else TODAYS_RULES


def sources_as_begun(config: Config, sources: list[Source]) -> list[Source]:
    """The first release read a folder's held-out files too. A run that it began goes on with the files that it had."""
    if config.resume is None or not is_run(config.resume):
        return sources
    record = Run.open(config.resume).record
    if record.template_edition > 1:
        return sources
    return [as_begun(source, _hashes(record)) for source in sources]


def open_run(config: Config, facts: RunRecord, claim: Claim) -> Run:
    """`facts` describe the model and the data. On a resume they must be the same as when the run began."""
    if config.resume and is_run(config.resume):
        run = Run.open(config.resume)
        _check_facts(config.resume, run.record, facts)
        return run
    # A resumed run may have been killed before it had a record. It then begins again in the same folder.
    settings = asdict(replace(config, resume=None))
    todays_rules = {"data_edition": EDITION, "favours_last_epoch": True}
    facts = facts.model_copy(update={"started_in": str(Path.cwd()), **todays_rules})
    run = Run.create(config.resume or config.output_dir, settings, facts)
    if config.resume is None:
        _take(claim, run.path)
    return run


def _take(claim: Claim, folder: Path) -> None:
    claim.take(folder, "training", "It is training there. Wait for it to end, or stop it first.")


def _check_facts(name: str, then: RunRecord, now: RunRecord) -> None:
    old = _hashes(then)
    new = _hashes(now)
    if changed := sorted(file for file in old.keys() | new.keys() if old.get(file) != new.get(file)):
        raise UsageError(f"{changed[0]} has changed since {name} began. Restore it, or start a new run.")
    for fact in _FIXED_FACTS:
        if getattr(then, fact) == getattr(now, fact):
            continue
        if fact == "token_hash" and then.data_edition < EDITION:
            log.warning(
                "%s was begun by an earlier release. Its files are unchanged but now give other tokens, most likely "
                "because records that were misread or dropped are now read whole. It goes on with these.",
                name,
            )
            continue
        raise UsageError(
            f"{name} began with {fact.replace('_', ' ')} {getattr(then, fact)}, "
            f"which is now {getattr(now, fact)}. Restore that, or start a new run."
        )


def _hashes(record: RunRecord) -> dict[str, str]:
    return {kept_rows.by_name(file): sha256 for source in record.inputs for file, sha256 in source.sha256.items()}
