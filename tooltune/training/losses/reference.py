"""The reference of DPO and KL: the starting model's log-probabilities, computed before the first update and saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from tooltune.errors import Stopped, missing_from_run
from tooltune.ranks import Ranks
from tooltune.training.data.batching import Updates
from tooltune.training.data.datum import Datum, Example, TopTokens, datums_of
from tooltune.training.prefix_tree.forward import Forward, Prediction
from tooltune.training.prefix_tree.micro_batches import flattened
from tooltune.utils import progress
from tooltune.utils.files import atomic_file, read_json, write_json

T = TypeVar("T")

_PAIRS = "reference.json"
_TOP_TOKENS = "reference-top.npz"


@dataclass
class Reference:
    """Gives datums their reference values, from `folder` if they are there. `tokens` counts those that it computed."""

    forward: Forward
    updates: Updates
    ranks: Ranks
    folder: Path
    # After the first update, the model in memory is no longer the reference.
    is_untrained: bool
    tokens: int = 0

    def attached(self, dataset: Sequence[Example], kl_datums: Sequence[Datum], top_k: int) -> list[Example]:
        """The data set, with log-probabilities on both sides of each pair, and top tokens on `kl_datums`."""
        pairs = [datum for datum in datums_of(dataset) if datum.rejected]
        sides = dict(zip(pairs, self._pair_log_probs(pairs), strict=True)) if pairs else {}
        tops = dict(zip(kl_datums, self._top_tokens(kl_datums, top_k), strict=True)) if kl_datums else {}

        def attach(datum: Datum) -> Datum:
            found = replace(datum, reference_top=tops.get(datum))
            if not datum.rejected:
                return found
            chosen, rejected = sides[datum]
            return replace(
                found, reference_log_prob=chosen, rejected=replace(datum.rejected, reference_log_prob=rejected)
            )

        return [replace(example, datums=[attach(datum) for datum in example.datums]) for example in dataset]

    def _pair_log_probs(self, pairs: Sequence[Datum]) -> list[list[float]]:
        file = self.folder / _PAIRS
        if self._must_compute(file):
            found = self._compute(pairs, self.forward, lambda each: each.row_log_probs().view(-1, 2).tolist())
            self.ranks.once(lambda: write_json(file, found))
        return self.ranks.once(lambda: read_json(file))

    def _top_tokens(self, datums: Sequence[Datum], top_k: int) -> list[TopTokens]:
        file = self.folder / _TOP_TOKENS
        if self._must_compute(file):
            chosen_sides = [replace(datum, rejected=None) for datum in datums]
            found = self._compute(chosen_sides, replace(self.forward, top_k=top_k), _read_top_tokens)
            self.ranks.once(lambda: _save(file, found))
        return self.ranks.each(lambda: _load(file, datums))

    def _must_compute(self, file: Path) -> bool:
        missing = not self.ranks.once(file.exists)
        if missing and not self.is_untrained:
            raise missing_from_run(file)
        return missing

    @torch.no_grad()
    def _compute(self, datums: Sequence[Datum], forward: Forward, read: Callable[[Prediction], list[T]]) -> list[T]:
        """One value for each datum. They all make one tree, so that each prefix runs once."""
        everything = self.updates.update([Example(list(datums))])
        numbers = {datum: number for number, datum in enumerate(datums)}
        found: dict[int, T] = {}
        forward.model.eval()
        batches = everything.by_rank[self.ranks.rank]
        groups = sum(bool(batch.datums) for batch in flattened(batches))
        for prediction in progress.shown(forward.walk(batches), "Running the reference", "micro-batches", groups):
            if self.ranks.signalled and self.ranks.size == 1:  # Several ranks can agree to stop only after an update.
                raise Stopped("Stopped before the first update.")
            found |= zip((numbers[datum] for datum in prediction.datums), read(prediction), strict=True)
        forward.model.train()
        self.tokens += everything.computed_tokens
        for others in self.ranks.gather(found):
            found = found | others
        return [found[number] for number in range(len(datums))]


def _read_top_tokens(prediction: Prediction) -> list[TopTokens]:
    ids = prediction.by_row(prediction.ids[:, 1:].int().cpu())
    log_probs = prediction.by_row(prediction.log_probs[:, 1:].cpu())
    return [TopTokens(*(each.numpy() for each in both)) for both in zip(ids, log_probs, strict=True)]


def _save(file: Path, tops: list[TopTokens]) -> None:
    ids, log_probs = np.concatenate([top.ids for top in tops]), np.concatenate([top.log_probs for top in tops])
    with atomic_file(file, "wb") as target:
        np.savez(target, ids=ids, log_probs=log_probs)


def _load(file: Path, datums: Sequence[Datum]) -> list[TopTokens]:
    ends = np.cumsum([len(datum.labels) for datum in datums])[:-1]
    with np.load(file) as saved:
        return list(map(TopTokens, np.split(saved["ids"], ends), np.split(saved["log_probs"], ends)))
