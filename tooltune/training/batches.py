"""Orders traces into updates of the optimizer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from tooltune.training.examples import Encoded
from tooltune.training.passes import Packer, Pass


@dataclass(frozen=True)
class UpdatePasses:
    """`by_rank` has each rank's passes. The counts are for all ranks together."""

    by_rank: list[list[Pass]]
    labels: int
    row_tokens: int
    computed_tokens: int


@dataclass
class Updates:
    """The trainer's data loader. The order depends on the seed and the epoch, never on the number of ranks."""

    dataset: Sequence[Encoded]
    traces_per_update: int
    seed: int
    packer: Packer
    ranks: int = 1
    group: bool = True
    epoch: int = 0
    skip: int = 0

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.traces_per_update) - self.skip

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def skipping(self, count: int) -> "Updates":
        return replace(self, skip=count)

    def order(self) -> list[list[int]]:
        """The traces of each update in this epoch. Those of one group stay together, where there are enough."""
        rng = Random(f"{self.seed}:{self.epoch}")
        groups: dict[object, list[int]] = {}
        for index in rng.sample(range(len(self.dataset)), len(self.dataset)):
            groups.setdefault(self.dataset[index].group if self.group else index, []).append(index)
        size = self.traces_per_update
        parts = [part for members in groups.values() for part in _in_parts(members, size)]
        rng.shuffle(parts)
        left_over = [index for part in parts if len(part) < size for index in part]
        updates = [part for part in parts if len(part) == size] + _in_parts(left_over, size)
        rng.shuffle(updates)
        return sorted(updates, key=lambda update: len(update) < size)

    def __iter__(self) -> Iterator[dict[str, UpdatePasses]]:
        for update in self.order()[self.skip :]:
            yield {"update": self.passes(update)}

    def passes(self, update: list[int]) -> UpdatePasses:
        traces = [self.dataset[index] for index in update]
        sequences = [tokens for trace in traces for tokens in trace.sequences]
        by_rank = self.packer.split(sequences, self.ranks)
        return UpdatePasses(
            by_rank,
            labels=sum(int(tokens.labelled.sum()) for tokens in sequences),
            row_tokens=sum(trace.row_tokens for trace in traces),
            computed_tokens=sum(self.packer.computed_tokens(one) for passes in by_rank for one in passes),
        )


def _in_parts(indices: list[int], size: int) -> list[list[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
