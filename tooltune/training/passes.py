"""Splits the sequences of one update among ranks, and each rank's share into passes that fit a budget."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tooltune.training.examples import Tokens, rows_of
from tooltune.training.tree import distinct_tokens, in_tree_order

# The sequences of one forward and backward pass.
Pass = list[Tokens]


class Packer(Protocol):
    def split(self, sequences: Sequence[Tokens], ranks: int) -> list[list[Pass]]:
        """The passes of each rank. A sequence that is longer than the budget has a pass to itself."""

    def computed_tokens(self, one: Pass) -> int: ...


@dataclass(frozen=True)
class TreePacker:
    """A pass is a prefix tree of at most `budget` distinct tokens."""

    budget: int
    # Each branch holds a copy of its ancestors' keys and values. This is one token's copy, as a share of a token.
    ancestor_cost: float = 0.0

    def split(self, sequences: Sequence[Tokens], ranks: int) -> list[list[Pass]]:
        placed = in_tree_order(sequences)
        # The smallest load with which the ranks can hold the update, each taking neighbours in the tree.
        loads = range(sum(len(tokens.inputs) for tokens in sequences) + 1)
        load = bisect_left(loads, True, key=lambda load: len(_cut(placed, load)) <= ranks)
        shares = _cut(placed, load)
        passes = [_cut(in_tree_order(share), self.budget, self.ancestor_cost) for share in shares]
        return passes + [[] for _ in range(ranks - len(passes))]

    def computed_tokens(self, one: Pass) -> int:
        return distinct_tokens(rows_of(one))


def _cut(placed: Sequence[tuple[Tokens, int]], budget: int, ancestor_cost: float = 0.0) -> list[Pass]:
    passes: list[Pass] = []
    size = 0.0
    for tokens, shared in placed:
        size += len(tokens.inputs) - shared + ancestor_cost * shared
        if not passes or size > budget:
            passes.append([])
            size = len(tokens.inputs)
        passes[-1].append(tokens)
    return passes


@dataclass(frozen=True)
class PaddedPacker:
    """A pass is sequences of about one length, in at most `budget` tokens with their padding."""

    budget: int
    # The padding that costs as much as starting another pass.
    most_padding: int
    # Sequences up to this length and those past it never share a pass.
    apart_at: int | None = None

    def split(self, sequences: Sequence[Tokens], ranks: int) -> list[list[Pass]]:
        shares: list[list[Tokens]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for tokens in sorted(sequences, key=lambda tokens: -len(tokens.ids)):
            lightest = loads.index(min(loads))
            shares[lightest].append(tokens)
            loads[lightest] += len(tokens.ids)
        return [self._cut(share) for share in shares]

    def computed_tokens(self, one: Pass) -> int:
        rows = rows_of(one)
        return len(rows) * max(len(tokens.inputs) for tokens in rows)

    def _cut(self, longest_first: list[Tokens]) -> list[Pass]:
        passes: list[Pass] = []
        for tokens in longest_first:
            if passes and self._fits([*passes[-1], tokens]):
                passes[-1].append(tokens)
            else:
                passes.append([tokens])
        return passes

    def _fits(self, one: Pass) -> bool:
        lengths = [len(tokens.inputs) for tokens in rows_of(one)]
        if self.apart_at and min(lengths) <= self.apart_at < max(lengths):
            return False
        size = self.computed_tokens(one)
        return size <= self.budget and size - sum(lengths) <= self.most_padding
