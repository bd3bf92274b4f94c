"""Keys and values of texts that have run, kept for the prompts that start with them."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from os.path import commonprefix

import torch
from transformers import PreTrainedConfig

from tooltune.inference.kv_cache import only_full_attention

_BLOCK = 8
_MOST_BYTES = 2 * 2**30

# A block's tokens, after the hash of all that precede them.
_Key = tuple[int, tuple[int, ...]]


def can_keep_prefixes(config: PreTrainedConfig) -> bool:
    """Not where a token's keys depend on the length of the whole text, or differ from its values in shape."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    depends_on_length = rope.get("rope_type") in ("longrope", "dynamic")
    is_latent = hasattr(text, "kv_lora_rank")  # Its keys and values have different sizes.
    return only_full_attention(config) and not depends_on_length and not is_latent


class PrefixCache:
    """States have the shape (layer, keys or values, head, token, size). The least recently used are dropped first."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self._blocks: OrderedDict[_Key, torch.Tensor] = OrderedDict()
        self.bytes_held = 0

    def known(self, tokens: Sequence[int]) -> int:
        """How many of the first tokens are kept."""
        return _BLOCK * len(self._kept_keys(tokens))

    def states(self, tokens: Sequence[int], start: int = 0) -> torch.Tensor | None:
        """Those of the `known` tokens from `start` on, or None if there are none. `start` is a result of `known`."""
        keys = self._kept_keys(tokens)
        self._mark_used(keys)
        keys = keys[start // _BLOCK :]
        return torch.cat([self._blocks[key] for key in keys], dim=3) if keys else None

    def shared(self, texts: Sequence[list[int]]) -> int:
        """How many first tokens are kept and common to all texts. A text's last token always runs, for its logits."""
        return self.known(commonprefix([text[:-1] for text in texts]))

    def keep(self, tokens: Sequence[int], states_from: Callable[[int], torch.Tensor]) -> None:
        """`states_from(start)` gives the states of `tokens[start:]`."""
        keys = list(_keys(tokens))
        kept = len(self._kept_keys(tokens))
        if kept < len(keys):
            blocks = states_from(kept * _BLOCK).split(_BLOCK, dim=3)
            for key, block in zip(keys[kept:], blocks, strict=False):  # A last block that is not full is left out.
                self._blocks[key] = block.clone()
                self.bytes_held += block.nbytes
        self._mark_used(keys)
        while self.bytes_held > self._most_bytes:
            _, dropped = self._blocks.popitem(last=False)
            self.bytes_held -= dropped.nbytes

    def worth_running(self, texts: Sequence[list[int]], least_saved: int) -> Iterator[list[int]]:
        """The prefixes that several texts share and that are not kept. The caller keeps each before the next.

        They take at most half of the room, so that none is dropped again before it is used.
        """
        in_order = sorted(texts)
        shared = {_whole_blocks(commonprefix(pair)) for pair in pairwise(in_order)}
        added = 0.0
        for prefix in map(list, sorted(shared, key=lambda prefix: (len(prefix), prefix))):
            users = bisect_right(in_order, [*prefix, 2**63]) - bisect_left(in_order, prefix)
            new_tokens = len(prefix) - self.known(prefix)
            if new_tokens * (users - 1) < least_saved:
                continue
            yield prefix
            added += new_tokens * self._bytes_per_token()
            if added > self._most_bytes / 2:
                return

    def _bytes_per_token(self) -> float:
        return self.bytes_held / (_BLOCK * len(self._blocks)) if self._blocks else float("inf")

    def _kept_keys(self, tokens: Sequence[int]) -> list[_Key]:
        kept = []
        for key in _keys(tokens):
            if key not in self._blocks:
                break
            kept.append(key)
        return kept

    def _mark_used(self, keys: Sequence[_Key]) -> None:
        """From the end, so that a block outlives those that follow it, which are of no use without it."""
        for key in reversed(keys):
            self._blocks.move_to_end(key)


def _whole_blocks(tokens: Sequence[int]) -> tuple[int, ...]:
    return tuple(tokens[: len(tokens) - len(tokens) % _BLOCK])


def _keys(tokens: Sequence[int]) -> Iterator[_Key]:
    key: _Key = (0, ())
    for start in range(0, len(tokens) - _BLOCK + 1, _BLOCK):
        key = (hash(key), tuple(tokens[start : start + _BLOCK]))
        yield key
