"""Stage 1: where a call might open, and what it might say."""

from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

from tooltune.inference.kv_cache import GrowingLayer
from tooltune.inference.local import sampler
from tooltune.toolformer.tools import TextTool
from tooltune.toolformer.wire import Wire


class _Branches:
    """One cache in which every token has a parent, so that all samples read the same copy of their prefix."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._cache = Cache(layer_class_to_replicate=GrowingLayer)
        # For each token, which tokens it attends to: itself and its ancestors.
        self._seen: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._seen)

    def keep(self, size: int) -> None:
        """Forgets all but the first tokens."""
        if size < len(self):
            self._cache.crop(size - len(self))
            del self._seen[size:]

    def extend(self, tokens: list[int], parents: list[int], wanted: list[int] | None = None) -> torch.Tensor:
        """Logits after the new tokens, or after those of them in `wanted`. The root's parent is -1."""
        start = len(self)
        device = self._model.device
        visible = np.zeros((len(tokens), start + len(tokens)), bool)
        for row, parent in enumerate(parents):
            if parent >= 0:
                visible[row, : parent + 1] = self._seen[parent]
            visible[row, start + row] = True
            self._seen.append(visible[row, : start + row + 1])
        mask = torch.where(torch.from_numpy(visible), 0.0, -torch.inf).to(device, self._model.dtype)
        output = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.from_numpy(visible.sum(1) - 1)[None].to(device),
            attention_mask=mask[None, None],
            cache=self._cache,
            use_cache=True,
            logits_to_keep=0 if wanted is None else torch.tensor(wanted, device=device),
        )
        return output.logits[0].float()

    def chain(self, tokens: list[int], wanted: list[int]) -> torch.Tensor:
        """Runs the tokens one after another, from the newest token in the cache."""
        parents = range(len(self) - 1, len(self) + len(tokens) - 1)
        return self.extend(tokens, list(parents), wanted)

    def fork(self, parents: list[int], tokens: list[int]) -> tuple[list[int], torch.Tensor]:
        """Runs the same tokens after each parent. Gives the new tips, and logits as [parent, token, vocabulary]."""
        links = []
        tips = []
        for parent in parents:
            tip = parent
            for _ in tokens:
                links.append(tip)
                tip = len(self) + len(links) - 1
            tips.append(tip)
        logits = self.extend(tokens * len(parents), links)
        return tips, logits.view(len(parents), len(tokens), -1)


@dataclass
class _Draw:
    """One sample under way. `tip` is its last token in the cache."""

    position: int
    tip: int
    tokens: list[int] = field(default_factory=list)


class Proposer:
    """One tool's few-shot prompt is run once, and serves every text."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, wire: Wire, tool: TextTool, max_call_tokens: int) -> None:
        self.tool = tool
        self._wire = wire
        self._limit = max_call_tokens
        self._branches = _Branches(model)
        self._branches.chain(wire.start + wire.encode(wire.in_prompt(tool.prompt, tool.name) + "\n\nInput:"), [0])
        self._prompt_size = len(self._branches)
        # The name is known, so samples are spent on the input alone. The bracket may merge with what follows.
        self._head = wire.encode(f" {wire.opener}{tool.name}")

    @torch.no_grad()
    def positions(self, ids: list[int]) -> dict[int, float]:
        """The top k places above tau_s, with the probability that a call opens there. A call stands between words."""
        wire = self._wire
        places = wire.word_starts(ids)
        if not places:
            return {}
        self._branches.keep(self._prompt_size)
        first = wire.encode(" " + wire.decode(ids[:1]))  # After "Input:" the text follows a space.
        lead = first + ids[1:] + wire.encode("\nOutput:") + first
        # The token before place p of the output's text is number `origin + p` in the cache.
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
        logits_after = dict(zip(tips, forked[:, -1], strict=True))
        sample = sampler(1.0, seed=seed)
        found = []
        while draws:
            going = []
            for draw in draws:
                draw.tokens.append(sample(logits_after[draw.tip], 0))
                text = self._wire.decode(draw.tokens)
                argument = self._argument_in(text)
                is_hopeless = not text.startswith("(") or "\n" in text or len(draw.tokens) >= self._limit
                if argument is not None or is_hopeless:
                    found.append((draw.position, argument))
                else:
                    going.append(draw)
            draws = going
            logits_after = self._advance(draws)
        return found

    def _argument_in(self, text: str) -> str | None:
        """The input of a whole call, given what the model wrote after the tool's name."""
        inner, closed, _ = text.partition(")" + self._wire.closer)
        return inner[1:].strip() if closed and inner.startswith("(") else None

    def _advance(self, draws: list[_Draw]) -> dict[int, torch.Tensor]:
        """Runs each draw's newest token, and gives the logits after each new tip. Draws that agree share a branch."""
        if not draws:
            return {}
        links = dict.fromkeys((draw.tip, draw.tokens[-1]) for draw in draws)
        new_tips = {link: len(self._branches) + number for number, link in enumerate(links)}
        logits = self._branches.extend([token for _, token in links], [tip for tip, _ in links])
        for draw in draws:
            draw.tip = new_tips[draw.tip, draw.tokens[-1]]
        return dict(zip(new_tips.values(), logits, strict=True))
