"""Orders traces into updates of the optimizer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from tooltune.training.data.datum import Datum, Example, datums_of
from tooltune.training.prefix_tree.micro_batches import MicroBatch, Packer, flattened, in_lockstep


@dataclass(frozen=True)
class Update:
    """The work of one optimizer step. `by_rank` has each rank's micro-batches; the rest is for all ranks together."""

    datums: list[Datum]
    by_rank: list[list[MicroBatch]]
    row_tokens: int

    @property
    def computed_tokens(self) -> int:
        return sum(batch.tokens for batches in self.by_rank for batch in flattened(batches))


@dataclass
class Updates:
    """The trainer's data loader. The order depends on the seed and the epoch, never on the number of ranks."""

    dataset: list[Example]
    traces_per_update: int
    seed: int
    packer: Packer
    ranks: int = 1
    group: bool = True
    # Whether the ranks meet in every forward and backward pass, as under FSDP.
    lockstep: bool = False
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

    def __iter__(self) -> Iterator[dict[str, Update]]:
        for numbers in self.order()[self.skip :]:
            yield {"update": self.update([self.dataset[number] for number in numbers])}

    def update(self, examples: Sequence[Example]) -> Update:
        datums = datums_of(examples)
        by_rank = self.packer.split(datums, self.ranks)
        row_tokens = sum(example.row_tokens for example in examples)
        return Update(datums, in_lockstep(by_rank) if self.lockstep else by_rank, row_tokens)


def _in_parts(indices: list[int], size: int) -> list[list[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
