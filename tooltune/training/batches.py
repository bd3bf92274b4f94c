"""Orders traces into optimizer steps, and splits each step among ranks and into passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from tooltune.training.examples import Encoded, Tokens
from tooltune.training.tree import in_tree_order


@dataclass(frozen=True)
class Work:
    """One optimizer step. `passes` has a list for each rank; the counts are for the whole step."""

    passes: list[list[list[Tokens]]]
    labels: int
    row_tokens: int
    computed_tokens: int


@dataclass
class Steps:
    """The trainer's data loader. The order depends on the seed and the epoch, never on the number of ranks."""

    dataset: Sequence[Encoded]
    traces_per_step: int
    seed: int
    budget: int
    ranks: int = 1
    share: bool = True
    group: bool = True
    epoch: int = 0
    skip: int = 0

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.traces_per_step) - self.skip

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def skipping(self, count: int) -> "Steps":
        return replace(self, skip=count)

    def order(self) -> list[int]:
        rng = Random(f"{self.seed}:{self.epoch}")
        groups: dict[object, list[int]] = {}
        for index in rng.sample(range(len(self.dataset)), len(self.dataset)):
            groups.setdefault(self.dataset[index].group if self.group else index, []).append(index)
        size = self.traces_per_step
        runs = [members[start : start + size] for members in groups.values() for start in range(0, len(members), size)]
        rng.shuffle(runs)
        # Full runs stay whole steps; the rest are chained and cut.
        loose = [index for run in runs if len(run) < size for index in run]
        steps = [run for run in runs if len(run) == size] + [
            loose[start : start + size] for start in range(0, len(loose), size)
        ]
        rng.shuffle(steps)
        return [index for step in sorted(steps, key=lambda step: len(step) < size) for index in step]

    def __iter__(self) -> Iterator[dict[str, Work]]:
        order, size = self.order(), self.traces_per_step
        for start in range(self.skip * size, len(order), size):
            yield {"work": self.plan([self.dataset[index] for index in order[start : start + size]])}

    def plan(self, traces: Sequence[Encoded]) -> Work:
        sequences = [tokens for trace in traces for tokens in trace.sequences]
        ordered = [(tokens, shared * self.share) for tokens, shared in in_tree_order(sequences)]
        # The smallest load with which the ranks can hold the step, each taking neighbours in the tree.
        low, high = 0, sum(len(tokens.ids) for tokens in sequences)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if len(cut(ordered, middle)) <= self.ranks else (middle + 1, high)
        passes = [cut(part, self.budget * self.share) for part in cut(ordered, low)]
        return Work(
            [[[tokens for tokens, _ in one] for one in mine] for mine in passes] + [[]] * (self.ranks - len(passes)),
            labels=sum(int(tokens.labelled.sum()) for tokens in sequences),
            row_tokens=sum(trace.row_tokens for trace in traces),
            computed_tokens=sum(_cost(one) for mine in passes for one in mine),
        )


def _cost(part: Sequence[tuple[Tokens, int]]) -> int:
    return sum(len(tokens.ids) - 1 - shared for tokens, shared in part) + part[0][1]


def cut(ordered: Sequence[tuple[Tokens, int]], budget: int) -> list[list[tuple[Tokens, int]]]:
    """Runs of neighbours with at most `budget` distinct tokens. A sequence longer than that stands alone."""
    parts: list[list[tuple[Tokens, int]]] = []
    size = 0
    for tokens, shared in ordered:
        size += len(tokens.ids) - 1 - shared
        if not parts or size > budget:
            parts.append([])
            size = len(tokens.ids) - 1
        parts[-1].append((tokens, shared))
    return parts
