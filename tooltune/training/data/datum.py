"""The token sequences that are trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tooltune.trace import Trace
from tooltune.utils.files import digest


@dataclass(frozen=True, eq=False)
class TopTokens:
    """A model's likeliest tokens at each label, with their log-probabilities. Both have the shape (labels, k)."""

    ids: np.ndarray
    log_probs: np.ndarray


@dataclass(frozen=True, eq=False)
class Datum:
    """A token sequence to train on. `labelled[i]` says that token i is predicted from the tokens before it."""

    ids: np.ndarray
    labelled: np.ndarray
    # Each label's weight in the cross entropy. None is 1 for all.
    weights: np.ndarray | None = None
    # For the margin loss: the one label is the token that starts a call, and this says if a call is right there.
    should_call: bool | None = None
    # Whether that decision needs a clear margin even where the starting model had none.
    must_be_sure: bool = False
    # Whether calibration holds that decision, so that the margin loss leaves it alone.
    is_calibrated: bool = False
    # For DPO: the same prompt with the worse reply.
    rejected: "Datum | None" = None
    # What the starting model gives: the log-probability of all labels together for DPO, and its top tokens for KL.
    reference_log_prob: float | None = None
    reference_top: TopTokens | None = None

    @property
    def inputs(self) -> np.ndarray:
        """The last token predicts nothing, so the model never sees it."""
        return self.ids[:-1]

    @property
    def predicts(self) -> np.ndarray:
        """For each input, whether the token after it is labelled."""
        return self.labelled[1:]

    @property
    def labels(self) -> np.ndarray:
        return self.ids[1:][self.predicts]

    @property
    def label_weights(self) -> np.ndarray:
        return np.ones(len(self.labels), np.float32) if self.weights is None else self.weights

    @property
    def rows(self) -> tuple["Datum", ...]:
        """The sequences that the model runs for it: itself, and the rejected side of a pair."""
        return (self, self.rejected) if self.rejected else (self,)


def rows_of(datums: Sequence[Datum]) -> list[Datum]:
    return [row for datum in datums for row in datum.rows]


@dataclass(frozen=True)
class Example:
    """One trace as tokens. It is one datum, unless the template rewrites earlier turns."""

    datums: list[Datum]
    # Traces with the same group start with the same tools and system prompt.
    group: str = ""
    # The tokens that it would take with one row for each step.
    row_tokens: int = 0


def datums_of(dataset: Iterable[Example]) -> list[Datum]:
    return [datum for example in dataset for datum in example.datums]


def longest(dataset: Sequence[Example]) -> int:
    """The most input tokens in one sequence."""
    return max(len(row.inputs) for row in rows_of(datums_of(dataset)))


@dataclass(frozen=True)
class Step:
    """A prompt and its target. `prompt` is the prompt's length, or 0 if the template refused the step.

    Where later steps continue it, `ids` is a view of the start of their array, so a long trace is held once.
    """

    ids: np.ndarray
    prompt: int

    @property
    def whole(self) -> np.ndarray:
        """The array that `ids` is the start of."""
        return self.ids if self.ids.base is None else self.ids.base

    def continues(self, earlier: "Step") -> bool:
        size = len(earlier.ids)
        return size <= self.prompt and (self.whole is earlier.whole or np.array_equal(self.ids[:size], earlier.ids))


def join_steps(steps: Sequence[Step], group: str = "") -> Example:
    """Steps that continue one another become one sequence, with the labels of all."""
    chains: list[list[Step]] = []
    for step in steps:
        if chains and step.continues(chains[-1][-1]):
            chains[-1].append(step)
        else:
            chains.append([step])
    return Example([_joined(chain) for chain in chains], group, sum(len(step.ids) for step in steps))


def _joined(chain: list[Step]) -> Datum:
    labelled = np.zeros(len(chain[-1].ids), bool)
    for step in chain:
        labelled[step.prompt : len(step.ids)] = True
    return Datum(chain[-1].ids, labelled)


def group_of(trace: Trace) -> str:
    return digest([trace.tools, [turn.content for turn in trace.system]])
