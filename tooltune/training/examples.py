"""The token sequences that are trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tooltune.files import digest
from tooltune.trace import Trace


@dataclass(frozen=True, eq=False)
class Tokens:
    """`labelled[i]` says that token i is to be predicted from the tokens before it."""

    ids: np.ndarray
    labelled: np.ndarray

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


@dataclass(frozen=True, eq=False)
class Pair(Tokens):
    """Two replies to one prompt, which must be in the same pass.

    To a packer it is one sequence, of the size that it has in a tree: the chosen side, and then the rejected reply.
    """

    chosen: Tokens
    rejected: Tokens

    @classmethod
    def of(cls, chosen: Tokens, rejected: Tokens) -> "Pair":
        reply = rejected.labels
        labelled = np.concatenate([chosen.labelled, np.zeros(len(reply), bool)])
        return cls(np.concatenate([chosen.ids, reply]), labelled, chosen, rejected)


def rows_of(sequences: Sequence[Tokens]) -> list[Tokens]:
    """What the model is given: both sides of each pair, and any other sequence as it is."""
    return [row for each in sequences for row in ((each.chosen, each.rejected) if isinstance(each, Pair) else (each,))]


@dataclass(frozen=True)
class Encoded:
    """One trace. It is one sequence, unless the template rewrites earlier turns."""

    sequences: list[Tokens]
    # Traces with the same group start with the same tools and system prompt.
    group: str = ""
    # The tokens that it would take with one row for each step.
    row_tokens: int = 0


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


def join_steps(steps: Sequence[Step], group: str = "") -> Encoded:
    """Steps that continue one another become one sequence, with the labels of all."""
    chains: list[list[Step]] = []
    for step in steps:
        if chains and step.continues(chains[-1][-1]):
            chains[-1].append(step)
        else:
            chains.append([step])
    return Encoded([_joined(chain) for chain in chains], group, sum(len(step.ids) for step in steps))


def _joined(chain: list[Step]) -> Tokens:
    labelled = np.zeros(len(chain[-1].ids), bool)
    for step in chain:
        labelled[step.prompt : len(step.ids)] = True
    return Tokens(chain[-1].ids, labelled)


def group_of(trace: Trace) -> str:
    return digest([trace.tools, [turn.content for turn in trace.system]])
