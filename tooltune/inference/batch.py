"""Rows that are decoded together: what they start with runs once, and finished rows leave."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Literal

import torch
from transformers import Cache, PreTrainedModel

from tooltune.inference.attention import decoding_attention_in, takes_decoding_attention
from tooltune.inference.cuda import without_cudnn_attention
from tooltune.inference.guided import Chooser, GrammarError
from tooltune.inference.kv_cache import GrowingLayer, only_full_attention, stacked
from tooltune.inference.prefix_cache import PrefixCache

_PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}
# A shorter prefix is copied for each row, since SDPA is faster on prompts that are mostly their own.
_WORTH_SHARING = 128


@dataclass(eq=False)
class Row:
    """A prompt and the tokens written after it. `status` is set when it is finished."""

    prompt: list[int]
    limit: int
    choose: Chooser | None = None
    # Ends the row early, given its tokens so far.
    enough: Callable[[list[int]], bool] | None = None
    # Whether a later prompt may start with this row's text.
    may_continue: bool = False
    new: list[int] = field(default_factory=list)
    status: Literal["ok", "cut_off", "failed"] | None = None
    error: str = ""

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.new)

    @property
    def text(self) -> list[int]:
        return self.prompt + self.new

    def advance(self, logits: torch.Tensor, best: int, stops: Sequence[int]) -> None:
        try:
            token = self.choose(logits, best) if self.choose else best
        except GrammarError as error:
            self.status = "failed"
            self.error = str(error)
            return
        if token not in stops:
            self.new.append(token)
        if token in stops or (self.enough and self.enough(self.new)):
            self.status = "ok"
        elif len(self.new) >= self.limit:
            self.status = "cut_off"


def shared_tokens(model: PreTrainedModel, rows: Sequence[Row], prefixes: PrefixCache | None) -> int:
    """How many first tokens a batch of these rows would hold only once."""
    if prefixes is None or len(rows) < 2 or not takes_decoding_attention(model):
        return 0
    shared = prefixes.shared([row.text for row in rows])
    return shared if shared >= _WORTH_SHARING else 0


class DecodingBatch:
    """Between calls it holds the logits of each row's next token: `advance` uses them, and `step` makes the next."""

    _mask: torch.Tensor
    _logits: torch.Tensor

    def __init__(self, model: PreTrainedModel, rows: list[Row], prefixes: PrefixCache | None = None) -> None:
        """With `prefixes`, the model must be one that `can_keep_prefixes`."""
        self.rows = rows
        self._prefixes = prefixes
        self._model = model
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._takes = inspect.signature(inner.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in self._takes), "past_key_values")
        self.can_join = only_full_attention(model.config)
        self._cache = Cache(layer_class_to_replicate=GrowingLayer) if self.can_join else None
        self._uses_our_attention = takes_decoding_attention(model)
        # The prefix of all rows is held once, beside the cache, which has only what follows it.
        self._shared = shared_tokens(model, rows, prefixes)
        self._shared_states = prefixes.states(rows[0].text[: self._shared]) if prefixes else None
        self._prefill([row.text for row in rows])

    @property
    def live(self) -> list[Row]:
        return [row for row in self.rows if not row.status]

    def advance(self, stops: Sequence[int]) -> Iterator[Row]:
        """Gives each row its next token, and yields it."""
        for row, logits, best in zip(self.rows, self._logits, self._logits.argmax(-1).tolist(), strict=True):
            row.advance(logits, best, stops)
            if row.status and row.may_continue:
                self.keep(row)
            yield row

    def keep(self, row: Row) -> None:
        """Puts the states of the row's tokens, as far as they have run, into the cache of prefixes."""
        if self._prefixes is None or self._cache is None:
            return
        place = self.rows.index(row)
        columns = self._mask[place].nonzero()[:, 0]
        layers = self._cache.layers

        def states_from(start: int) -> torch.Tensor:
            own = torch.stack([layer.states(place, columns[max(0, start - self._shared) :]) for layer in layers])
            return own if self._shared_states is None else torch.cat([self._shared_states[:, :, :, start:], own], 3)

        self._prefixes.keep(row.text[: self._shared + len(columns)], states_from)

    def step(self) -> None:
        if len(self.live) < len(self.rows):
            self._drop_finished()
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._forward(self._tensor([row.new[-1:] for row in self.rows]), self._mask)

    def join(self, other: "DecodingBatch") -> None:
        """Takes in the other batch's rows. Both must be `can_join`, and made without `prefixes`."""
        assert self._cache is not None and other._cache is not None
        for ours, theirs in zip(self._cache.layers, other._cache.layers, strict=True):
            ours.add_rows(theirs)
        self.rows = self.rows + other.rows
        self._mask = stacked(self._mask, other._mask, dimension=1)
        self._logits = torch.cat([self._logits, other._logits])

    def _tensor(self, values: Sequence[int] | Sequence[list[int]]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._model.device)

    def _prefill(self, texts: list[list[int]]) -> None:
        """Runs what is not known of each text. Padding stands between that and the known part."""
        known = self._load_prefixes(texts) if self._prefixes else self._run_common_prefix(texts)
        rests = [text[self._shared + count :] for text, count in zip(texts, known, strict=True)]
        before = max(known)
        width = max(map(len, rests))
        ids = self._tensor([rest[-1:] * (width - len(rest)) + rest for rest in rests])
        marks = [
            [1] * count + [0] * (before - count + width - len(rest)) + [1] * len(rest)
            for count, rest in zip(known, rests, strict=True)
        ]
        self._mask = self._tensor(marks)
        at_once = _PREFILL_TOKENS.get(ids.device.type, _PREFILL_TOKENS["cpu"])
        stride = max(32, at_once // len(texts)) if self.can_join else width
        for start in range(0, width, stride):
            self._forward(ids[:, start : start + stride], self._mask[:, : before + start + stride])

    def _run_common_prefix(self, texts: list[list[int]]) -> list[int]:
        # Only full attention allows padding after it.
        shared = min(len(commonprefix(texts)), min(map(len, texts)) - 1) if self.can_join else 0
        if shared:
            self._forward(self._tensor([texts[0][:shared]]), self._tensor([[1] * shared]))
        return [shared] * len(texts)

    def _load_prefixes(self, texts: list[list[int]]) -> list[int]:
        """Gives the tokens that each row has in the cache. A text's last token always runs, for its logits."""
        assert self._prefixes is not None and self._cache is not None
        known = [self._prefixes.known(text[:-1]) - self._shared for text in texts]
        room = max(known) + max(len(text) - self._shared - count for text, count in zip(texts, known, strict=True))
        layers = self._cache.layers
        for place, text in enumerate(texts):
            states = self._prefixes.states(text[:-1], self._shared)
            if states is None:
                continue
            if not layers:
                layers += [GrowingLayer.of_zeros(states[0], len(texts), max(known), room) for _ in states]
            for layer, (keys, values) in zip(layers, states, strict=True):
                layer.keys[place, :, : known[place]] = keys
                layer.values[place, :, : known[place]] = values
        return known

    @torch.no_grad()
    def _forward(self, ids: torch.Tensor, mask: torch.Tensor) -> None:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :] + self._shared
        optional = {"position_ids": positions, "logits_to_keep": 1}
        extras = {name: value for name, value in optional.items() if name in self._takes}
        if self._cache_name == "cache_params" and self._cache is not None:
            mask = mask[:, -1:]
        if self._shared_states is not None:
            extras["shared_prefix"] = self._shared_states
        with (
            without_cudnn_attention(),
            decoding_attention_in(self._model) if self._uses_our_attention else nullcontext(),
        ):
            output = self._model(
                input_ids=ids, attention_mask=mask, use_cache=True, **extras, **{self._cache_name: self._cache}
            )
        self._cache = getattr(output, self._cache_name)
        self._logits = output.logits[:, -1].float()

    def _drop_finished(self) -> None:
        """Fills their places from the end, so that little of the cache moves."""
        assert self._cache is not None
        count = len(self.live)
        holes = [place for place in range(count) if self.rows[place].status]
        fillers = [place for place in range(count, len(self.rows)) if not self.rows[place].status]
        filled = dict(zip(holes, fillers, strict=True))
        kept = [filled.get(place, place) for place in range(count)]
        self.rows = [self.rows[place] for place in kept]
        self._mask = self._mask[kept]
        if not self.can_join:
            self._cache.reorder_cache(self._tensor(kept))
            return
        # When a long row has left, those that joined it need not carry its width.
        unused = int(self._mask.any(0).int().argmax())
        self._mask = self._mask[:, unused:]
        moves = (self._tensor(holes), self._tensor(fillers))
        for layer in self._cache.layers:
            layer.drop_rows(*moves, count)
            layer.drop_columns(unused)
