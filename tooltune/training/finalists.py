"""The best-scoring epochs of a run. Their adapters are kept until the retention check has chosen among them."""

import shutil
from pathlib import Path

from tooltune.store.records import BestEpoch
from tooltune.store.runs import Run
from tooltune.utils.files import replace_folder

FOLDER = "epochs"
# Each one that is tried costs a retention check.
_MOST = 3


def folder_of(run: Run, finalist: BestEpoch) -> Path:
    return run.path / FOLDER / str(finalist.epoch)


def with_another(finalists: tuple[BestEpoch, ...], new: BestEpoch, kept: BestEpoch | None) -> tuple[BestEpoch, ...]:
    """The epoch that is kept, and then the others by score. A tie goes to the later epoch."""
    ranked = sorted([*finalists, new], key=lambda each: (each == kept, each.score, each.epoch), reverse=True)
    return tuple(ranked[:_MOST])


def settle(run: Run) -> None:
    """Makes the chosen epoch the run's adapter, and removes the others but for one that was passed over."""
    record = run.record
    assert record.best and record.retention
    passed_over = record.retention.passed_over
    if passed_over and (chosen := folder_of(run, record.best)).exists():
        replace_folder(chosen, run.adapter)
    remove_all_but(run, (passed_over,) if passed_over else ())


def remove_all_but(run: Run, kept: tuple[BestEpoch, ...]) -> None:
    for folder in set((run.path / FOLDER).glob("*")) - {folder_of(run, each) for each in kept}:
        shutil.rmtree(folder)
    if not kept:
        shutil.rmtree(run.path / FOLDER, ignore_errors=True)
