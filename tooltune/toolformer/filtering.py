"""Stage 3: whether a call's result helps to predict the text after it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from transformers import PreTrainedModel

from tooltune.config import SharingConfig
from tooltune.toolformer.wire import Candidate, Wire
from tooltune.training import check
from tooltune.training.budget import first_packer
from tooltune.training.examples import Tokens
from tooltune.training.forward import PassLoss

# max(0, 1 - 0.2 t), normalised. Later tokens weigh nothing, so they are never run.
WEIGHTS = np.array([1.0, 0.8, 0.6, 0.4, 0.2]) / 3


class Filter:
    def __init__(self, model: PreTrainedModel, wire: Wire) -> None:
        self._wire = wire
        ids = np.array(wire.start + wire.encode("A short text of a few words checks that sharing is exact."))
        sample = Tokens(ids, np.ones(len(ids), bool))
        attention = check.choose_attention(model, SharingConfig(), sample, longest=1024, device=model.device)
        self._loss = PassLoss(model, model.device, attention, check.head_can_be_chunked(model, sample))
        packer = first_packer(attention is not None, model.device, check.rope_switch(model.config))
        self._packer = replace(packer, budget=2 * packer.budget)  # No activations are kept here.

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
            (passes,) = self._packer.split(list(sequences.values()), ranks=1)
            for members in passes:
                each = self._loss(members).split([len(tokens.labels) for tokens in members])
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
