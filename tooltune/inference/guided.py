"""Guided decoding with llguidance."""

import math
import re
from collections.abc import Callable, Sequence

import llguidance
import llguidance.hf
import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from tooltune.errors import UsageError
from tooltune.formats.base import Format
from tooltune.formats.grammar import Constraint, Rules
from tooltune.trace import Tool

# Picks the next token from the logits, given the most likely one.
Chooser = Callable[[torch.Tensor, int], int]
_LARGE_NUMBER = re.compile(rb"\d+(\.\d+)?[eE]\+?\d{3,}$")


class GrammarError(UsageError):
    """No reply can be guided for these tools."""


class Guide:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, fmt: Format, stops: list[int]) -> None:
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, eos_token=stops)
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._fmt = fmt
        self._stops = stops
        self._letter = self._tokenizer.greedy_tokenize("a")

    def _token_id(self, text: str) -> int | None:
        token = self._added.get(text)
        return token if token is not None and self._tokenizer.is_special_token(token) else None

    def matcher(self, tools: Sequence[Tool], constraint: Constraint) -> llguidance.LLMatcher:
        try:
            matcher = llguidance.LLMatcher(self._tokenizer, self._grammar(tools, constraint), log_level=0)
        except ValueError as error:
            raise GrammarError(f"A schema of the request gives no grammar: {error}") from error
        if matcher.is_error():
            raise GrammarError(f"A schema of the request gives no grammar: {matcher.get_error()[:300]}")
        return matcher

    def _grammar(self, tools: Sequence[Tool], constraint: Constraint) -> str:
        if constraint.answer is None or constraint.may_call:
            return self._fmt.grammar(tools, constraint, self._token_id)
        rules = Rules()  # The whole reply is the JSON value; see `structured`.
        return rules.lark(rules.value(constraint.answer))

    def chooser(self, tools: Sequence[Tool], constraint: Constraint, sample: Chooser | None = None) -> Chooser:
        matcher = self.matcher(tools, constraint)
        written: list[int] = []

        def choose(logits: torch.Tensor, best: int) -> int:
            token = best
            # A tuned model's first choice is nearly always allowed, and checking one token is far cheaper than a mask.
            if sample or best >= self._tokenizer.vocab_size or not matcher.validate_tokens([best]):
                token = _best_allowed(matcher, logits, sample)
            while self._overflows(matcher, [*written[-32:], token]):
                logits = logits.index_fill(0, torch.tensor(token, device=logits.device), -torch.inf)
                token = _best_allowed(matcher, logits, sample)
            if token not in self._stops:
                matcher.consume_token(token)
            if matcher.is_error():
                raise GrammarError(f"Guided decoding failed: {matcher.get_error()[:300]}")
            written.append(token)
            return token

        return choose

    def _overflows(self, matcher: llguidance.LLMatcher, tokens: list[int]) -> bool:
        """JSON's grammar allows 1e999, which is no finite number. Where a letter may follow, it is only text."""
        if not self._tokenizer.decode_bytes(tokens[-1:]).isdigit():
            return False
        number = _LARGE_NUMBER.search(self._tokenizer.decode_bytes(tokens))
        return bool(number and math.isinf(float(number[0])) and not matcher.validate_tokens(self._letter))


def _best_allowed(matcher: llguidance.LLMatcher, logits: torch.Tensor, sample: Chooser | None) -> int:
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    allowed = torch.from_numpy(bits[: len(logits)]).to(logits.device, torch.bool)
    logits = logits[: len(allowed)].masked_fill(~allowed, -torch.inf)
    return sample(logits, int(logits.argmax())) if sample else int(logits.argmax())
