"""Tokenises passages piece by piece, so that text which several steps or traces repeat is tokenised once.

A tokenizer first splits its input at added tokens, and treats the parts apart. So pieces that start at such a token
give exactly the ids of the whole text.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tooltune.formats.base import Format
from tooltune.training.data.datum import Step
from tooltune.training.data.render import Passage

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class _StepPieces(NamedTuple):
    """A step as so many of its passage's pieces, the pieces that end its prompt, and its target."""

    turn: int
    shared: int
    rest: list[str]
    target: str
    end: str


class PieceTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, fmt: Format) -> None:
        self._tokenizer = tokenizer
        breaks = _safe_breaks(tokenizer, fmt)
        self._break = re.compile("|".join(map(re.escape, breaks)) or "(?!)")

    def steps(self, traces: Sequence[list[Passage]]) -> list[dict[int, Step]]:
        """For each trace, its steps by turn."""
        split = [[self._split(passage) for passage in passages] for passages in traces]
        texts: set[str] = set()
        for pieces, steps in (passage for passages in split for passage in passages):
            texts.update(pieces[: steps[-1].shared])
            texts.update(text for step in steps for text in (*step.rest, step.target))
        ids = self._encoded(list(texts))
        return [
            {turn: step for passage in passages for turn, step in self._assembled(*passage, ids).items()}
            for passages in split
        ]

    def _pieces(self, text: str) -> list[str]:
        starts = [0, *(match.start() for match in self._break.finditer(text))]
        return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]

    def _split(self, passage: Passage) -> tuple[list[str], list[_StepPieces]]:
        breaks = list(self._break.finditer(passage.text))
        ends = [match.end() for match in breaks]
        steps = []
        for turn, cut, ending, target, end in passage.steps:
            shared = bisect_right(ends, cut)  # The piece after these starts with a token that the prompt holds whole.
            start = breaks[shared - 1].start() if shared else 0
            steps.append(_StepPieces(turn, shared, self._pieces(passage.text[start:cut] + ending), target, end))
        return self._pieces(passage.text), steps

    def _encoded(self, texts: list[str]) -> dict[str, np.ndarray]:
        if not texts:
            return {}
        rows = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids
        return {text: np.array(row, np.int32) for text, row in zip(texts, rows, strict=True)}

    def _assembled(self, pieces: list[str], steps: list[_StepPieces], ids: dict[str, np.ndarray]) -> dict[int, Step]:
        """From the last step back, so that an earlier step can be a view of the array of one that continues it."""
        shared = [ids[piece] for piece in pieces[: steps[-1].shared]]
        offsets = [0, *accumulate(map(len, shared))]
        whole = np.empty(0, np.int32)
        found = {}
        for step in reversed(steps):
            end = np.array([self._tokenizer.convert_tokens_to_ids(step.end)], np.int32)
            own = np.concatenate([*(ids[piece] for piece in step.rest), ids[step.target], end])
            start = offsets[step.shared]
            if not np.array_equal(whole[start : start + len(own)], own):
                whole = np.concatenate([whole[:start], own] if len(whole) else [*shared, own])
            size = start + len(own)
            found[step.turn] = Step(whole[:size], size - len(ids[step.target]) - 1)
        return dict(reversed(found.items()))


def _safe_breaks(tokenizer: PreTrainedTokenizerBase, fmt: Format) -> list[str]:
    """Control tokens of the template before which text can be cut with no effect on its ids."""
    if not tokenizer.is_fast or tokenizer.split_special_tokens:
        return []
    added = list(tokenizer.added_tokens_decoder.values())
    used = {token for token in fmt.frame.control if token in fmt.frame.template} | {fmt.frame.end}
    # These options make a token's match depend on the text before it.
    plain = [token.content for token in added if not (token.lstrip or token.single_word or token.normalized)]
    contents = [token.content for token in added]
    return [text for text in plain if text in used and not any(_can_overlap(other, text) for other in contents)]


def _can_overlap(other: str, text: str) -> bool:
    """Whether the added token `other` could be matched across the start of `text`, or in its place."""
    if other != text and text in other:
        return True
    return any(other.endswith(text[:size]) for size in range(1, len(text)))
