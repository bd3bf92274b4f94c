"""Keeps tokenised traces on disk, by content. Steps that share an array share it in the file too."""

import logging
from pathlib import Path

import numpy as np

from tooltune.training.data.datum import Step
from tooltune.utils.files import atomic_file

log = logging.getLogger(__name__)


def load(path: Path, traces: int) -> list[dict[int, Step]] | None:
    """None if the file is missing or damaged. Either way it is made again."""
    found: list[dict[int, Step]] = [{} for _ in range(traces)]
    try:
        with np.load(path) as saved:
            wholes = [part.copy() for part in np.split(saved["ids"], saved["ends"][:-1])]
            for trace, turn, whole, size, prompt in saved["steps"].tolist():
                found[trace][turn] = Step(wholes[whole][:size], prompt)
    except Exception:  # A damaged archive can fail in any way.
        return None
    return found


def save(path: Path, traces: list[dict[int, Step]]) -> None:
    wholes: list[np.ndarray] = []
    rows = []
    for trace, steps in enumerate(traces):
        for turn, step in steps.items():
            if not wholes or step.whole is not wholes[-1]:
                wholes.append(step.whole)
            rows.append((trace, turn, len(wholes) - 1, len(step.ids), step.prompt))
    if not rows:
        return
    try:
        with atomic_file(path, "wb") as file:
            np.savez(file, ids=np.concatenate(wholes), ends=np.cumsum([len(whole) for whole in wholes]), steps=rows)
    except OSError as error:
        log.debug("The tokens were not cached: %s", error)
