"""Lays sequences out as a prefix tree, so that each distinct prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tooltune.training.data.datum import Datum


class Branch(NamedTuple):
    """The way from the root to a leaf. Its first `ancestors` tokens belong to the past, or to earlier branches."""

    path: np.ndarray
    ancestors: int


class Segment(NamedTuple):
    """A stretch of `Tree.ids` with no fork inside it. `parent` is the segment that it goes on from, or -1."""

    start: int
    stop: int
    parent: int


@dataclass(frozen=True)
class Tree:
    """Tokens in depth-first order, so token j is visible to token i exactly when j <= i < ends[j].

    The first `past` tokens are a prefix of all the others, and have run already. They are counted in every index, and
    left out of `ids` alone.
    """

    ids: np.ndarray
    past: int
    positions: np.ndarray
    ends: np.ndarray
    # The token before each one, or -1.
    parents: np.ndarray
    # For each label, row after row, the token that predicts it. The last token before a fork predicts several.
    sources: np.ndarray
    # Their own tokens, one branch after another, are `ids`.
    branches: list[Branch]

    @cached_property
    def segments(self) -> list[Segment]:
        """Parents come before their children."""
        parents = self.parents[self.past :] - self.past
        jumps = np.flatnonzero(parents != np.arange(len(parents)) - 1)
        cuts = np.unique([0, *jumps, *(parents[jumps] + 1), len(parents)]).tolist()
        ending_at = {stop: number for number, stop in enumerate(cuts, -1)}
        return [Segment(start, stop, ending_at[int(parents[start]) + 1]) for start, stop in pairwise(cuts)]


def common_length(one: np.ndarray, two: np.ndarray) -> int:
    size = min(len(one), len(two))
    differ = np.flatnonzero(one[:size] != two[:size])
    return int(differ[0]) if len(differ) else size


def in_tree_order(sequences: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Each sequence's number, and the tokens that it shares with the one before. Common prefixes are neighbours."""
    order = sorted(range(len(sequences)), key=lambda number: sequences[number].tobytes())
    shared = [common_length(sequences[before], sequences[number]) for before, number in pairwise(order)]
    return list(zip(order, [0, *shared], strict=False))


def distinct_tokens(rows: Sequence[Datum]) -> int:
    return sum(len(rows[number].inputs) - shared for number, shared in in_tree_order([row.inputs for row in rows]))


def build(rows: Sequence[Datum], past: int = 0) -> Tree:
    """All rows must start with the same `past` tokens, and go on after them."""
    total = distinct_tokens(rows)
    ids = np.empty(total, np.int64)
    positions = np.arange(total)
    ends = np.full(total, total)
    parents = np.arange(total) - 1
    sources = {}
    branches: list[Branch] = []
    path = np.arange(past)
    size = past
    for number, shared in in_tree_order([row.inputs for row in rows]):
        inputs = rows[number].inputs
        shared = max(shared, past)
        ends[path[shared:]] = size
        extends_last_branch = branches and shared == len(path)
        ancestors = branches.pop().ancestors if extends_last_branch else shared
        new = np.arange(size, size + len(inputs) - shared)
        path = np.concatenate([path[:shared], new])
        ids[new] = inputs[shared:]
        positions[new] = np.arange(shared, len(path))
        parents[new[:1]] = path[shared - 1] if shared else -1
        size += len(new)
        branches.append(Branch(path, ancestors))
        sources[number] = path[rows[number].predicts]
    in_given_order = np.concatenate([sources[number] for number in range(len(rows))])
    return Tree(ids[past:], past, positions, ends, parents, in_given_order, branches)
