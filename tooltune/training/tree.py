"""Lays sequences out as a prefix tree, so that each distinct prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tooltune.training.examples import Tokens


class Branch(NamedTuple):
    """An unbranched stretch of the tree. `path` leads from the root to its end, through `ancestors` others' tokens."""

    path: np.ndarray
    ancestors: int


class Placed(NamedTuple):
    """A sequence, and how many of its inputs it shares with the one before it in the tree."""

    tokens: Tokens
    shared: int


@dataclass(frozen=True)
class Tree:
    """Tokens in depth-first order, so token j is visible to token i exactly when j <= i < ends[j]."""

    ids: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    # Each label with the index of the token that predicts it. The last token before a fork predicts several.
    sources: np.ndarray
    labels: np.ndarray
    # Their own tokens, one branch after another, are the tree's tokens in order.
    branches: list[Branch]


def _common_length(one: np.ndarray, two: np.ndarray) -> int:
    size = min(len(one), len(two))
    differ = np.flatnonzero(one[:size] != two[:size])
    return int(differ[0]) if len(differ) else size


def in_tree_order(sequences: Sequence[Tokens]) -> list[Placed]:
    """Sorted so that sequences with a common prefix are neighbours."""
    placed = []
    before = np.empty(0, np.int32)
    for tokens in sorted(sequences, key=lambda tokens: tokens.inputs.tobytes()):
        placed.append(Placed(tokens, _common_length(before, tokens.inputs)))
        before = tokens.inputs
    return placed


def distinct_tokens(sequences: Sequence[Tokens]) -> int:
    return sum(len(tokens.inputs) - shared for tokens, shared in in_tree_order(sequences))


def build(sequences: Sequence[Tokens]) -> Tree:
    total = distinct_tokens(sequences)
    ids = np.empty(total, np.int64)
    positions = np.empty(total, np.int64)
    ends = np.full(total, total)
    sources = []
    labels = []
    branches: list[Branch] = []
    path = np.empty(0, np.int64)
    size = 0
    for tokens, shared in in_tree_order(sequences):
        ends[path[shared:]] = size
        extends_last_branch = branches and shared == len(path)
        ancestors = branches.pop().ancestors if extends_last_branch else shared
        new = np.arange(size, size + len(tokens.inputs) - shared)
        path = np.concatenate([path[:shared], new])
        ids[new] = tokens.inputs[shared:]
        positions[new] = np.arange(shared, len(path))
        size += len(new)
        branches.append(Branch(path, ancestors))
        sources.append(path[tokens.predicts])
        labels.append(tokens.labels)
    return Tree(ids, positions, ends, np.concatenate(sources), np.concatenate(labels), branches)
