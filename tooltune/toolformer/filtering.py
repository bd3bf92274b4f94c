"""Stage 3: whether a call's result helps to predict the text after it."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from tooltune.config import SharingConfig
from tooltune.ranks import Ranks
from tooltune.toolformer.wire import Candidate, Wire
from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.plan import BUSY_TOKENS, checked_forward, packer_for
from tooltune.training.prefix_tree.self_check import rope_switch

# max(0, 1 - 0.2 t), normalised. Later tokens weigh nothing, so they are never run.
WEIGHTS = np.array([1.0, 0.8, 0.6, 0.4, 0.2]) / 3


class Filter:
    def __init__(self, model: PreTrainedModel, wire: Wire) -> None:
        self._wire = wire
        ids = np.array(wire.start + wire.encode("A short text of a few words checks that sharing is exact."))
        sample = Datum(ids, np.ones(len(ids), bool))
        self._forward = checked_forward(model, SharingConfig(), sample, 1024, model.device, Ranks())
        budget = 2 * BUSY_TOKENS[model.device.type]  # No activations are kept here.
        shares = self._forward.attention is not None
        self._packer = packer_for(shares, model.device, budget, rope_switch=rope_switch(model.config))

    @torch.no_grad()
    def losses(self, ids: list[int], asked: Sequence[tuple[str, int]]) -> list[float]:
        """L(z) for each pair of a z, put before the text, and a position. Equal prefixes are run once."""
        sequences = {}
        for before, position in dict.fromkeys(asked):
            lead = self._wire.start + self._wire.encode(before.lstrip())
            whole = np.array(lead + ids[: position + len(WEIGHTS)])
            sequences[before, position] = Datum(whole, np.arange(len(whole)) >= len(lead) + position)
        found: dict[Datum, float] = {}
        (batches,) = self._packer.split(list(sequences.values()), ranks=1)
        with self._forward.active():
            for prediction in self._forward.walk(batches):
                losses = prediction.by_row(-prediction.log_probs[:, 0].cpu())
                found |= {
                    row: float(loss.numpy() @ WEIGHTS[: len(loss)])
                    for row, loss in zip(prediction.rows, losses, strict=True)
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
