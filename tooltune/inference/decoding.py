"""Decides which rows are decoded together: all known at the start, or arriving while others run."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from tooltune.inference.batch import DecodingBatch, Row, shared_tokens
from tooltune.inference.kv_cache import only_full_attention, token_bytes
from tooltune.inference.prefix_cache import PrefixCache

_STRAGGLER_STEPS = 24
# Rows whose first so many tokens are the same make a family.
_FAMILY_TOKENS = 256
_SHARE_OF_A_GPU = 0.1


@dataclass(frozen=True)
class Batching:
    """The sizes that suit a device. On a GPU, a pass takes as long for one token as for thousands."""

    rows: int
    # Places in the cache at the start of a batch: its rows times its longest row, without the prefix that they share.
    places: int
    # A smaller family gets no batches of its own.
    least_family: int
    # A prefix gets a pass of its own if that saves at least so many tokens.
    worth_a_pass: int

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Batching":
        if model.device.type != "cuda":
            return _ON_A_CPU
        if not only_full_attention(model.config):  # Such a model takes all its prompts in one pass.
            return _ON_A_GPU
        # Not the free memory, or the same command would give other batches, which round otherwise.
        room = _SHARE_OF_A_GPU * torch.cuda.get_device_properties(model.device).total_memory
        return replace(_ON_A_GPU, places=max(_ON_A_GPU.places, int(room / token_bytes(model))))

    def fits(self, rows: Sequence[Row], shared: int = 0) -> bool:
        return len(rows) * (max(row.length for row in rows) - shared) <= self.places


_ON_A_CPU = Batching(rows=32, places=32768, least_family=4, worth_a_pass=32)
_ON_A_GPU = Batching(rows=256, places=32768, least_family=64, worth_a_pass=4096)


def decode(
    model: PreTrainedModel,
    rows: Sequence[Row],
    stops: Sequence[int],
    batch_size: int | None,
    prefixes: PrefixCache | None = None,
) -> Iterator[Row]:
    """In batches of about one length. Yields a row each time that it grows. Its status is set the last time."""
    batching = Batching.of(model)
    batch_size = batch_size or batching.rows
    while rows:
        _run_shared_prefixes(model, rows, prefixes)
        stragglers: list[Row] = []
        for family in _families(rows, batching.least_family) if prefixes else [rows]:
            waiting = sorted(family, key=lambda row: row.length - _known(row, prefixes))
            while waiting:
                # There may have been no room for their prefixes before.
                _run_shared_prefixes(model, waiting[:batch_size], prefixes)
                size = min(batch_size, len(waiting))
                shared = shared_tokens(model, waiting[:size], prefixes)
                while size > 1 and not batching.fits(waiting[:size], shared):
                    size -= 1
                batch = DecodingBatch(model, waiting[:size], prefixes)
                waiting = waiting[size:]
                # A few rows that run on and on wait for others like them, rather than have a batch to themselves.
                yield from _run(batch, stops, may_leave=size // 6 if waiting else 0)
                for row in batch.live:
                    batch.keep(row)
                stragglers += batch.live
                del batch  # Its cache goes before the next one is made.
        rows = stragglers


def _families(rows: Sequence[Row], least: int) -> list[list[Row]]:
    """Rows by the long prefix that they share, such as a tool list. All others make one more family."""
    starts = [tuple(row.prompt[:_FAMILY_TOKENS]) for row in rows]
    counts = Counter(start for start in starts if len(start) == _FAMILY_TOKENS)
    families: dict[tuple[int, ...], list[Row]] = {}
    for row, start in zip(rows, starts, strict=True):
        families.setdefault(start if counts[start] >= least else (), []).append(row)
    return list(families.values())


def _known(row: Row, prefixes: PrefixCache | None) -> int:
    return prefixes.known(row.text[:-1]) if prefixes else 0


def _run_shared_prefixes(model: PreTrainedModel, rows: Sequence[Row], prefixes: PrefixCache | None) -> None:
    if prefixes is None:
        return
    for prefix in prefixes.worth_running([row.text[:-1] for row in rows], Batching.of(model).worth_a_pass):
        row = Row(prefix, limit=0)
        DecodingBatch(model, [row], prefixes).keep(row)


def _run(batch: DecodingBatch, stops: Sequence[int], may_leave: int) -> Iterator[Row]:
    steps_since_one_finished = 0
    while True:
        yield from batch.advance(stops)
        live = len(batch.live)
        steps_since_one_finished = steps_since_one_finished + 1 if live == len(batch.rows) else 0
        if not live or (live <= may_leave and steps_since_one_finished >= _STRAGGLER_STEPS):
            return
        batch.step()


class RunningRows:
    """A row that is added starts at the next token, if there is room, and does not wait for others to finish.

    It joins their batch. Where the model's cache does not allow that, its batch takes turns with theirs.
    """

    def __init__(self, model: PreTrainedModel, stops: Sequence[int], most_rows: int) -> None:
        self._model = model
        self._stops = stops
        self._most_rows = most_rows
        self._batching = Batching.of(model)
        self._waiting: deque[Row] = deque()
        self._batches: list[DecodingBatch] = []

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    def step(self) -> Iterator[Row]:
        """Yields each running row with one more token. The caller may finish a row then, by setting its status."""
        self._admit()
        for batch in self._batches:
            yield from batch.advance(self._stops)
        self._batches = [batch for batch in self._batches if batch.live]
        for batch in self._batches:
            batch.step()

    def _admit(self) -> None:
        running = [row for batch in self._batches for row in batch.rows]
        new: list[Row] = []
        while self._waiting:
            together = [*running, *new, self._waiting[0]]
            if len(together) > 1 and (len(together) > self._most_rows or not self._batching.fits(together)):
                break
            new.append(self._waiting.popleft())
        if not new:
            return
        batch = DecodingBatch(self._model, new)
        if self._batches and batch.can_join:
            self._batches[0].join(batch)
        else:
            self._batches.append(batch)
