"""Weights the tokens at which a reply becomes a call or words.

One wrong choice there fails a task, yet it is one label among dozens, and the others' wording takes most of the loss.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from tooltune.training.data.datum import Datum, Example, datums_of

AUTO_WEIGHT = 8.0


def reply_starts(datum: Datum) -> np.ndarray:
    """The place in `ids` of each reply's first token."""
    return np.flatnonzero(datum.predicts & ~datum.labelled[:-1]) + 1


def share_of_calls(dataset: Sequence[Example], opening: list[int]) -> float:
    """The share of replies that start with `opening`, as calls do."""
    starts = (datum.ids[start : start + len(opening)] for datum in datums_of(dataset) for start in reply_starts(datum))
    return fmean(start.tolist() == opening for start in starts)


def weighted(dataset: Sequence[Example], opening: list[int], weight: float) -> list[Example]:
    """In each reply, the first token that departs from `opening` gets this weight, or else the opening's last."""
    return [replace(each, datums=[_weighted(datum, opening, weight) for datum in each.datums]) for each in dataset]


def _weighted(datum: Datum, opening: list[int], weight: float) -> Datum:
    weights = np.ones(len(datum.ids), np.float32)
    for start in reply_starts(datum):
        pairs = enumerate(zip(datum.ids[start:], opening, strict=False))
        weights[start + next((place for place, (one, other) in pairs if one != other), len(opening) - 1)] = weight
    return replace(datum, weights=weights[1:][datum.predicts])
