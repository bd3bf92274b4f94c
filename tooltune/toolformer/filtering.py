"""Step 3: whether a call's result helps to predict the text after it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tooltune.toolformer.wire import Candidate, Wire
from tooltune.training.batches import cut
from tooltune.training.examples import Tokens
from tooltune.training.forward import TreeLoss
from tooltune.training.tree import build, in_tree_order

# max(0, 1 - 0.2 t), normalised. Later tokens weigh nothing, so they are never run.
WEIGHTS = np.array([1.0, 0.8, 0.6, 0.4, 0.2]) / 3
_PASS_TOKENS = {"cpu": 1024, "cuda": 16384}


class Filter:
    def __init__(self, model: Any, wire: Wire) -> None:
        self._wire, self._loss = wire, TreeLoss(model)
        sample = np.array(wire.start + wire.encode("A short text of a few words checks that sharing is exact."))
        self._loss.check(Tokens(sample, sample >= 0), longest=1024)
        self._budget = _PASS_TOKENS.get(model.device.type, 1024) * self._loss.share

    @torch.no_grad()
    def losses(self, ids: list[int], asked: Sequence[tuple[str, int]]) -> list[float]:
        """L(z) for each pair of a z, put before the text, and a position. Equal prefixes are run once."""
        sequences = {}
        for before, position in dict.fromkeys(asked):
            lead = self._wire.start + self._wire.encode(before.lstrip())
            whole = np.array(lead + ids[: position + len(WEIGHTS)])
            sequences[before, position] = Tokens(whole, np.arange(len(whole)) >= len(lead) + position)
        found: dict[Tokens, float] = {}
        with self._loss.active():
            for part in cut(in_tree_order(list(sequences.values())), self._budget):
                members = [tokens for tokens, _ in part]
                each = self._loss(build(members)).split([int(tokens.labelled.sum()) for tokens in members])
                found |= {
                    tokens: float(loss.cpu().numpy() @ WEIGHTS[: len(loss)])
                    for tokens, loss in zip(members, each, strict=True)
                }
        return [found[sequences[pair]] for pair in asked]

    def gains(self, ids: list[int], calls: Sequence[Candidate], threshold: float) -> dict[Candidate, float]:
        """min(L(nothing), L(call)) - L(call with result), for each call that could reach the threshold.

        L(nothing) - L(call with result) bounds the gain from above, and so does L(nothing). A call that one of
        them rules out is left out with its other losses unrun, but for the worst, which the report shows.
        """

        def measure(some: Sequence[Candidate], with_result: bool | None) -> dict[Candidate, float]:
            asked = [
                ("" if with_result is None else self._wire.written(call, with_result), call.position) for call in some
            ]
            return dict(zip(some, self.losses(ids, asked), strict=True))

        nothing = measure(calls, None)
        helped = measure([call for call in calls if nothing[call] >= threshold], True)
        bounds = {call: nothing[call] - loss for call, loss in helped.items()}
        worst = min(bounds, key=bounds.__getitem__, default=None)
        bare = measure([call for call, bound in bounds.items() if bound >= threshold or call is worst], False)
        return {call: min(nothing[call], loss) - helped[call] for call, loss in bare.items()}
