"""Batched decoding: rows in length order, one run of their common prefix, and finished rows dropped."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import torch
from transformers import Cache, DynamicLayer

from tooltune.generation.guided import Chooser, GrammarError

_PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}
_BATCH_TOKENS = 32768
_STRAGGLER_STEPS = 24


@dataclass(eq=False)
class Row:
    prompt: list[int]
    limit: int
    choose: Chooser | None = None
    # Ends the row early, given its tokens so far.
    enough: Callable[[list[int]], bool] | None = None
    new: list[int] = field(default_factory=list)
    status: str | None = None
    error: str = ""

    def advance(self, logits: torch.Tensor, best: int, stops: Sequence[int]) -> None:
        try:
            token = self.choose(logits, best) if self.choose else best
        except GrammarError as error:
            self.status, self.error = "failed", str(error)
            return
        if token not in stops:
            self.new.append(token)
        if token in stops or (self.enough and self.enough(self.new)):
            self.status = "ok"
        elif len(self.new) >= self.limit:
            self.status = "cut_off"


class GrowingLayer(DynamicLayer):
    """Writes into spare room. The stock layer copies the whole cache for every token."""

    keys: torch.Tensor
    values: torch.Tensor
    _room: list[torch.Tensor] | None = None

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if self._room is None or self._room[0].shape[2] < end or len(self._room[0]) != len(keys):
            self._room = [
                each.new_empty(*each.shape[:2], end + max(96, end // 4), each.shape[3]) for each in (keys, values)
            ]
            if start:  # One cached row serves as the prefix of all.
                self._room[0][:, :, :start], self._room[1][:, :, :start] = self.keys, self.values
        self._room[0][:, :, start:end], self._room[1][:, :, start:end] = keys, values
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        self.is_initialized = True
        return self.keys, self.values

    def reorder_cache(self, kept: torch.Tensor) -> None:
        assert self._room is not None
        moved = (kept != torch.arange(len(kept), device=kept.device)).nonzero()[:, 0]
        for room in self._room:
            room[moved] = room[kept[moved]]
        self._room = [room[: len(kept)] for room in self._room]
        self.keys, self.values = self.keys[: len(kept)], self.values[: len(kept)]


def only_full_attention(config: Any) -> bool:
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    plain = set(kinds) == {"full_attention"} if kinds else not getattr(config, "sliding_window", None)
    return plain and getattr(config, "rope_parameters", None) is not None and not hasattr(config, "auto_map")


class _Batch:
    def __init__(self, model: Any, rows: list[Row]) -> None:
        self.model, self.rows = model, rows
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._takes = inspect.signature(inner.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in self._takes), "past_key_values")
        plain = only_full_attention(model.config)
        self._cache = Cache(layer_class_to_replicate=GrowingLayer) if plain else None
        self._prefill([row.prompt + row.new for row in rows], plain)

    def _prefill(self, texts: list[list[int]], plain: bool) -> None:
        device, width = self.model.device, max(map(len, texts))
        # Padding goes after the common prefix, which only full attention allows.
        shared = min(len(commonprefix(texts)), min(map(len, texts)) - 1) if plain else 0
        ids = torch.tensor(
            [text[:shared] + text[-1:] * (width - len(text)) + text[shared:] for text in texts], device=device
        )
        marks = [[1] * shared + [0] * (width - len(text)) + [1] * (len(text) - shared) for text in texts]
        self._mask = torch.tensor(marks, device=device)
        if shared:
            self._forward(ids[:1, :shared], self._mask[:1, :shared])
        step = max(32, _PREFILL_TOKENS.get(device.type, 1024) // len(texts)) if plain else width
        for start in range(shared, width, step):
            self._forward(ids[:, start : start + step], self._mask[:, : start + step])

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor) -> None:
        extras = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :], "logits_to_keep": 1}
        extras = {name: value for name, value in extras.items() if name in self._takes}
        if self._cache_name == "cache_params" and self._cache is not None:
            mask = mask[:, -1:]
        output = self.model(
            input_ids=ids, attention_mask=mask, use_cache=True, **extras, **{self._cache_name: self._cache}
        )
        self._cache, self.logits = getattr(output, self._cache_name), output.logits[:, -1].float()

    def step(self) -> None:
        """Drops finished rows, filling their places from the end so that little of the cache moves."""
        live = [index for index, row in enumerate(self.rows) if not row.status]
        if len(live) < len(self.rows):
            kept = [index if not self.rows[index].status else live.pop() for index in range(len(live))]
            self.rows, self._mask = [self.rows[index] for index in kept], self._mask[kept]
            assert self._cache is not None
            self._cache.reorder_cache(torch.tensor(kept, device=self._mask.device))
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._forward(torch.tensor([row.new[-1:] for row in self.rows], device=self._mask.device), self._mask)


@torch.no_grad()
def decode(model: Any, rows: Sequence[Row], stops: Sequence[int], batch_size: int) -> Iterator[Row]:
    """Yields a row each time that it grows. Its status is set the last time."""
    waiting = sorted(rows, key=lambda row: len(row.prompt))
    stragglers: list[Row] = []
    while waiting or stragglers:
        if not waiting:
            waiting, stragglers = sorted(stragglers, key=lambda row: len(row.prompt) + len(row.new)), []
        size = min(batch_size, len(waiting))
        while size > 1 and size * len(waiting[size - 1].prompt) > _BATCH_TOKENS:
            size -= 1
        batch, waiting, quiet = _Batch(model, waiting[:size]), waiting[size:], 0
        while True:
            for row, logits, best in zip(batch.rows, batch.logits, batch.logits.argmax(-1).tolist(), strict=True):
                row.advance(logits, best, stops)
                yield row
            live = [row for row in batch.rows if not row.status]
            quiet = quiet + 1 if len(live) == len(batch.rows) else 0
            # A few rows that run on and on wait for others like them, rather than have a batch to themselves.
            if not live or (waiting and quiet >= _STRAGGLER_STEPS and len(live) <= size // 6):
                stragglers += live
                break
            batch.step()
