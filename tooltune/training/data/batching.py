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


@dataclass(frozen=True)
class Extras:
    """Examples at the end of the data set that join the updates of the others, and add none of their own.

    First come `held_out` traces of the validation split, which are trained on once `held_out_until` epochs are over.
    Then come `replay` examples, of which each update takes the next `replay_per_update`.
    """

    held_out: int = 0
    held_out_until: int = 0
    replay: int = 0
    replay_per_update: int = 0

    def __len__(self) -> int:
        return self.held_out + self.replay

    def of_update(self, epoch: int, number: int, updates_per_epoch: int) -> list[int]:
        """Places among the extras. Epochs and updates count from 0."""
        # From the epoch's end, since the last update is the one that may be short.
        held_out = range(updates_per_epoch - 1 - number, self.held_out, updates_per_epoch)
        first = (epoch * updates_per_epoch + number) * self.replay_per_update
        taken = min(self.replay_per_update, self.replay)
        replay = [self.held_out + (first + each) % self.replay for each in range(taken)]
        return [*(held_out if epoch >= self.held_out_until else ()), *replay]


NO_EXTRAS = Extras()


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
    extras: Extras = NO_EXTRAS
    epoch: int = 0
    skip: int = 0

    @property
    def _traces(self) -> int:
        return len(self.dataset) - len(self.extras)

    def __len__(self) -> int:
        return math.ceil(self._traces / self.traces_per_update) - self.skip

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def skipping(self, count: int) -> "Updates":
        return replace(self, skip=count)

    def order(self) -> list[list[int]]:
        """The traces of each update in this epoch. Those of one group stay together, where there are enough."""
        rng = Random(f"{self.seed}:{self.epoch}")
        groups: dict[object, list[int]] = {}
        for index in rng.sample(range(self._traces), self._traces):
            groups.setdefault(self.dataset[index].group if self.group else index, []).append(index)
        size = self.traces_per_update
        parts = [part for members in groups.values() for part in _in_parts(members, size)]
        rng.shuffle(parts)
        left_over = [index for part in parts if len(part) < size for index in part]
        updates = [part for part in parts if len(part) == size] + _in_parts(left_over, size)
        rng.shuffle(updates)
        updates.sort(key=lambda update: len(update) < size)
        for number, update in enumerate(updates):
            update += [self._traces + place for place in self.extras.of_update(self.epoch, number, len(updates))]
        return updates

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
