"""Splits the datums of one update among ranks, and each rank's share into micro-batches."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from tooltune.training.data.datum import Datum, rows_of
from tooltune.training.prefix_tree.tree import common_length, distinct_tokens, in_tree_order

# Prefixes inside prefixes. Each is one more piece of keys for its branches to attend to.
_DEEPEST = 64


@dataclass(frozen=True)
class MicroBatch:
    """One forward and one backward pass, which compute `tokens` tokens: those of `rows`, after the first `past`.

    It is either a group of `datums`, or a prefix that has none. A prefix's `branches` run between its two passes.
    """

    rows: Sequence[Datum]
    tokens: int
    past: int = 0
    datums: Sequence[Datum] = ()
    branches: Sequence["MicroBatch"] = ()


def _unlabelled(inputs: np.ndarray) -> Datum:
    return Datum(np.append(inputs, inputs[-1]), np.zeros(len(inputs) + 1, bool))


_FILLER = MicroBatch([_unlabelled(np.zeros(1, np.int32))], tokens=0)


def flattened(batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
    for batch in batches:
        yield batch
        yield from flattened(batch.branches)


def in_lockstep(by_rank: Sequence[Sequence[MicroBatch]]) -> list[list[MicroBatch]]:
    """With fillers, so that every rank makes its forward and backward passes in the same order, as FSDP needs."""
    padded: list[list[MicroBatch]] = [[] for _ in by_rank]
    # A group never stands beside a prefix: its backward pass must follow at once, while the head is still gathered.
    for are_prefixes in (True, False):
        alike = [[batch for batch in batches if bool(batch.branches) is are_prefixes] for batches in by_rank]
        for together in zip_longest(*alike, fillvalue=_FILLER):
            below = in_lockstep([batch.branches for batch in together])
            for batches, batch, branches in zip(padded, together, below, strict=True):
                batches.append(replace(batch, branches=branches))
    return padded


class _Placed(NamedTuple):
    """A datum in tree order. `stem` is what a prefix may take of it, and `shared` what the datum before has too."""

    datum: Datum
    stem: np.ndarray
    size: int
    shared: int


def _place(datums: Sequence[Datum]) -> list[_Placed]:
    # Every row keeps a token of its own, and the two sides of a pair stay together.
    stems = [datum.ids[: common_length(datum.inputs[:-1], datum.rows[-1].inputs[:-1])] for datum in datums]
    return [
        _Placed(datums[number], stems[number], distinct_tokens(datums[number].rows), shared)
        for number, shared in in_tree_order(stems)
    ]


@dataclass(frozen=True)
class TreePacker:
    """A group holds at most `budget` tokens. A prefix that several groups share runs once, before them."""

    budget: int
    # What it costs to start a micro-batch, in tokens. A prefix that saves less is repeated instead.
    overhead: int = 0
    # Where each branch holds a copy of its ancestors' keys and values: one token's copy, as a share of a token.
    ancestor_cost: float = 0.0

    def split(self, datums: Sequence[Datum], ranks: int) -> list[list[MicroBatch]]:
        """The micro-batches of each rank. A datum that is longer than the budget has one to itself."""
        shares = _among_ranks(_place(datums), ranks)
        return [self._below(share, past=0, depth=0) for share in shares] + [[] for _ in range(ranks - len(shares))]

    def _below(self, placed: list[_Placed], past: int, depth: int) -> list[MicroBatch]:
        """The micro-batches for datums whose first `past` tokens have run."""
        prefixes = []
        small: list[list[_Placed]] = []
        waiting = [placed]
        while waiting:
            subtree = waiting.pop()
            groups = len(self._groups([[each] for each in subtree], past))
            if groups == 1:
                small.append(subtree)
                continue
            fork = min(each.shared for each in subtree[1:])
            if (fork - past) * (groups - 1) > self.overhead and depth < _DEEPEST:
                branches = self._below(subtree, fork, depth + 1)
                prefixes.append(MicroBatch([_unlabelled(subtree[0].stem[:fork])], fork - past, past, (), branches))
            else:
                waiting += reversed(_cut_at(fork, subtree))
        return prefixes + [_group([each.datum for each in group], past) for group in self._groups(small, past)]

    def _groups(self, subtrees: list[list[_Placed]], past: int) -> list[list[_Placed]]:
        """Neighbouring subtrees together, as far as the budget allows."""
        groups: list[list[_Placed]] = []
        size = 0.0
        for first, *others in subtrees:
            rest = sum(self._cost(each, each.shared) for each in others)
            if groups:
                size += self._cost(first, common_length(groups[-1][-1].stem, first.stem)) + rest
            if not groups or size > self.budget:
                groups.append([])
                size = self._cost(first, past) + rest
            groups[-1] += [first, *others]
        return groups

    def _cost(self, placed: _Placed, shared: int) -> float:
        return placed.size - shared + self.ancestor_cost * shared * len(placed.datum.rows)


def _group(datums: list[Datum], past: int) -> MicroBatch:
    rows = rows_of(datums)
    return MicroBatch(rows, distinct_tokens(rows) - past, past, datums)


def _cut_at(fork: int, subtree: list[_Placed]) -> list[list[_Placed]]:
    children = [subtree[:1]]
    for each in subtree[1:]:
        if each.shared == fork:
            children.append([])
        children[-1].append(each)
    return children


def _among_ranks(placed: list[_Placed], ranks: int) -> list[list[_Placed]]:
    """Each rank takes neighbours in the tree, with the smallest load at which the ranks can hold them all."""

    def shares(load: int) -> list[list[_Placed]]:
        found: list[list[_Placed]] = []
        size = 0
        for each in placed:
            size += each.size - each.shared
            if not found or size > load:
                found.append([])
                size = each.size
            found[-1].append(each)
        return found

    loads = range(sum(each.size for each in placed) + 1)
    return shares(bisect_left(loads, True, key=lambda load: len(shares(load)) <= ranks))


@dataclass(frozen=True)
class PaddedPacker:
    """For models that cannot share: datums of about one length, in at most `budget` tokens with their padding."""

    budget: int
    # The padding that costs as much as starting another micro-batch.
    overhead: int
    # Sequences up to this length and those past it never share a micro-batch.
    apart_at: int | None = None

    def split(self, datums: Sequence[Datum], ranks: int) -> list[list[MicroBatch]]:
        shares: list[list[Datum]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for datum in sorted(datums, key=lambda datum: -len(datum.ids)):
            lightest = loads.index(min(loads))
            shares[lightest].append(datum)
            loads[lightest] += len(datum.ids)
        return [self._cut(share) for share in shares]

    def _cut(self, longest_first: list[Datum]) -> list[MicroBatch]:
        batches: list[MicroBatch] = []
        for datum in longest_first:
            if batches and self._fits(larger := _padded([*batches[-1].datums, datum])):
                batches[-1] = larger
            else:
                batches.append(_padded([datum]))
        return batches

    def _fits(self, batch: MicroBatch) -> bool:
        lengths = [len(row.inputs) for row in batch.rows]
        if self.apart_at and min(lengths) <= self.apart_at < max(lengths):
            return False
        return batch.tokens <= self.budget and batch.tokens - sum(lengths) <= self.overhead


def _padded(datums: list[Datum]) -> MicroBatch:
    rows = rows_of(datums)
    return MicroBatch(rows, len(rows) * max(len(row.inputs) for row in rows), datums=datums)


Packer = TreePacker | PaddedPacker
