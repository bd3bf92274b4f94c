"""Step 1: where a call might open, and what it might say."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import Cache

from tooltune.generation.decoding import GrowingLayer
from tooltune.generation.local import sampler
from tooltune.toolformer.tools import TextTool
from tooltune.toolformer.wire import Wire


class _Branches:
    """One cache in which every token has a parent, so that all samples read the same copy of their prefix."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache = model, Cache(layer_class_to_replicate=GrowingLayer)
        self._seen: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._seen)

    def keep(self, size: int) -> None:
        if size < len(self):
            self._cache.crop(size - len(self))
            del self._seen[size:]

    def extend(self, tokens: list[int], parents: list[int], wanted: list[int] | None = None) -> torch.Tensor:
        """Logits after the new tokens, or after those of them in `wanted`. The root's parent is -1."""
        start, device = len(self), self._model.device
        visible = np.zeros((len(tokens), start + len(tokens)), bool)
        for row, parent in enumerate(parents):
            if parent >= 0:
                visible[row, : parent + 1] = self._seen[parent]
            visible[row, start + row] = True
            self._seen.append(visible[row, : start + row + 1])
        mask = torch.where(torch.from_numpy(visible), 0.0, -torch.inf).to(device, self._model.dtype)
        return (
            self._model(
                input_ids=torch.tensor([tokens], device=device),
                position_ids=torch.from_numpy(visible.sum(1) - 1)[None].to(device),
                attention_mask=mask[None, None],
                cache=self._cache,
                use_cache=True,
                logits_to_keep=0 if wanted is None else torch.tensor(wanted, device=device),
            )
            .logits[0]
            .float()
        )

    def chain(self, tokens: list[int], wanted: list[int]) -> torch.Tensor:
        return self.extend(tokens, list(range(len(self) - 1, len(self) + len(tokens) - 1)), wanted)

    def fork(self, parents: list[int], tokens: list[int]) -> tuple[list[int], torch.Tensor]:
        """Runs the same tokens after each parent. Gives the new tips, and logits as [parent, token, vocabulary]."""
        start, size = len(self), len(tokens)
        links = [
            parent if step == 0 else start + row * size + step - 1
            for row, parent in enumerate(parents)
            for step in range(size)
        ]
        logits = self.extend(tokens * len(parents), links)
        return [start + (row + 1) * size - 1 for row in range(len(parents))], logits.view(len(parents), size, -1)


@dataclass
class _Draw:
    position: int
    tip: int
    tokens: list[int] = field(default_factory=list)


class Proposer:
    """One tool's few-shot prompt is run once, and serves every text."""

    @torch.no_grad()
    def __init__(self, model: Any, wire: Wire, tool: TextTool, max_call_tokens: int) -> None:
        self.tool, self._wire, self._limit = tool, wire, max_call_tokens
        self._branches = _Branches(model)
        self._branches.chain(wire.start + wire.encode(wire.in_prompt(tool.prompt, tool.name) + "\n\nInput:"), [0])
        self._prompt_size = len(self._branches)
        # The name is known, so samples are spent on the input alone. The bracket may merge with what follows.
        self._head = wire.encode(f" {wire.opener}{tool.name}")

    @torch.no_grad()
    def positions(self, ids: list[int]) -> dict[int, float]:
        """The top k places above tau_s, with the probability that a call opens there. A call stands between words."""
        wire, places = self._wire, self._wire.word_starts(ids)
        if not places:
            return {}
        self._branches.keep(self._prompt_size)
        first = wire.encode(" " + wire.decode(ids[:1]))  # After "Input:" the text follows a space.
        lead = first + ids[1:] + wire.encode("\nOutput:") + first
        self._origin = self._prompt_size + len(lead) - 2
        logits = self._branches.chain(lead + ids[1 : places[-1]], [len(lead) - 2 + place for place in places])
        chances = logits.log_softmax(-1)[:, wire.opening[0]]
        if rest := wire.opening[1:]:
            _, later = self._branches.fork([self._origin + place for place in places], wire.opening[:-1])
            chances = chances + later.log_softmax(-1)[:, range(len(rest)), rest].sum(1)
            self._branches.keep(self._origin + places[-1] + 1)
        ranked = sorted(zip(chances.exp().tolist(), places, strict=True), reverse=True)[: self.tool.k]
        return {place: chance for chance, place in ranked if chance > self.tool.tau_s}

    @torch.no_grad()
    def samples(self, places: list[int], seed: int) -> list[tuple[int, str | None]]:
        """m draws at each of the places that `positions` just gave: the input, or None if no whole call came."""
        if not places:
            return []
        tips, forked = self._branches.fork([self._origin + place for place in places], self._head)
        draws = [_Draw(place, tip) for place, tip in zip(places, tips, strict=True) for _ in range(self.tool.m)]
        after = dict(zip(tips, forked[:, -1], strict=True))
        sample, found = sampler(1.0, seed=seed), []
        while draws:
            going: list[_Draw] = []
            for draw in draws:
                draw.tokens.append(sample(after[draw.tip], 0))
                text = self._wire.decode(draw.tokens)
                inner, closed, _ = text.partition(")" + self._wire.closer)
                if closed or "\n" in text or not text.startswith("(") or len(draw.tokens) >= self._limit:
                    found.append((draw.position, inner[1:].strip() if closed and inner.startswith("(") else None))
                else:
                    going.append(draw)
            # Draws that agree so far are one branch.
            steps = {
                step: len(self._branches) + n
                for n, step in enumerate(dict.fromkeys((draw.tip, draw.tokens[-1]) for draw in going))
            }
            if draws := going:
                logits = self._branches.extend([token for _, token in steps], [tip for tip, _ in steps])
                after = dict(zip(steps.values(), logits, strict=True))
            for draw in draws:
                draw.tip = steps[draw.tip, draw.tokens[-1]]
        return found
