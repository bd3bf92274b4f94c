"""Lays sequences out as a prefix tree, so that each distinct prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tooltune.training.examples import Tokens


@dataclass(frozen=True)
class Tree:
    """Tokens in depth-first order, so token j is visible to token i exactly when j <= i < ends[j]."""

    ids: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    # Each label with the index of the token that predicts it. The last token before a fork predicts several.
    sources: np.ndarray
    labels: np.ndarray
    # For each unbranched stretch: the path from the root to its end, and how many of those tokens are ancestors.
    runs: list[tuple[np.ndarray, int]]


def common_length(one: np.ndarray, two: np.ndarray) -> int:
    size = min(len(one), len(two))
    differ = np.flatnonzero(one[:size] != two[:size])
    return int(differ[0]) if len(differ) else size


def in_tree_order(sequences: Sequence[Tokens]) -> list[tuple[Tokens, int]]:
    """Each sequence with the number of inputs that it shares with the one before. A last token is no input."""
    ordered = sorted(sequences, key=lambda tokens: tokens.ids[:-1].tobytes())
    shared = [common_length(one.ids[:-1], two.ids[:-1]) for one, two in zip(ordered, ordered[1:], strict=False)]
    return list(zip(ordered, [0, *shared], strict=False))


def distinct_tokens(sequences: Sequence[Tokens]) -> int:
    return sum(len(tokens.ids) - 1 - shared for tokens, shared in in_tree_order(sequences))


def build(sequences: Sequence[Tokens]) -> Tree:
    total = distinct_tokens(sequences)
    ids, positions, ends = np.empty(total, np.int64), np.empty(total, np.int64), np.full(total, total)
    sources, labels = [], []
    runs: list[tuple[np.ndarray, int]] = []
    path, size = np.empty(0, np.int64), 0
    for tokens, shared in in_tree_order(sequences):
        new = np.arange(size, size + len(tokens.ids) - 1 - shared)
        ends[path[shared:]] = size
        ancestors = runs.pop()[1] if runs and shared == len(path) else shared
        path = np.concatenate([path[:shared], new])
        ids[new], positions[new] = tokens.ids[shared:-1], np.arange(shared, len(path))
        size += len(new)
        runs.append((path, ancestors))
        sources.append(path[tokens.labelled[1:]])
        labels.append(tokens.ids[1:][tokens.labelled[1:]])
    return Tree(ids, positions, ends, np.concatenate(sources), np.concatenate(labels).astype(np.int64), runs)
