"""Guided decoding with llguidance."""

from collections.abc import Callable, Sequence
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import torch

from tooltune.errors import UsageError
from tooltune.formats.base import Format
from tooltune.formats.grammar import Constraint
from tooltune.trace import Tool

# Picks the next token from the logits, given the most likely one.
Chooser = Callable[[torch.Tensor, int], int]


class GrammarError(UsageError):
    """No reply can be guided for these tools."""


class Guide:
    def __init__(self, tokenizer: Any, fmt: Format, stops: list[int]) -> None:
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, eos_token=stops)
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._fmt, self._stops = fmt, stops

    def _token_id(self, text: str) -> int | None:
        token = self._added.get(text)
        return token if token is not None and self._tokenizer.is_special_token(token) else None

    def matcher(self, tools: Sequence[Tool], constraint: Constraint) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(
            self._tokenizer, self._fmt.grammar(tools, constraint, self._token_id), log_level=0
        )
        if matcher.is_error():
            raise GrammarError(f"The tools' schemas give no grammar: {matcher.get_error()[:300]}")
        return matcher

    def chooser(self, tools: Sequence[Tool], constraint: Constraint, sample: Chooser | None = None) -> Chooser:
        matcher = self.matcher(tools, constraint)

        def choose(logits: torch.Tensor, best: int) -> int:
            # A tuned model's first choice is nearly always allowed, and checking one token is far cheaper than a mask.
            if sample is None and best < self._tokenizer.vocab_size and matcher.validate_tokens([best]):
                token = best
            else:
                bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
                allowed = torch.from_numpy(bits[: len(logits)]).to(logits.device, torch.bool)
                logits = logits[: len(allowed)].masked_fill(~allowed, -torch.inf)
                token = int(logits.argmax())
                token = sample(logits, token) if sample else token
            if token not in self._stops:
                matcher.consume_token(token)
            if matcher.is_error():
                raise GrammarError(f"Guided decoding failed: {matcher.get_error()[:300]}")
            return token

        return choose
