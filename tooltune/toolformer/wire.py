"""How calls are written in text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Candidate:
    """A call that would stand before token `position` of its text."""

    tool: str
    position: int
    argument: str
    result: str


class Wire:
    """Writes a call as ` [Tool(input) -> result]`, with the run's own markers in place of the brackets and arrow."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, markers: list[str]) -> None:
        self._tokenizer = tokenizer
        self.opener, self.arrow, self.closer = (marker.strip() for marker in markers)
        # Every text starts here, so that its first token has something to be predicted from.
        self.start = [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
        self.end = [tokenizer.eos_token_id]
        self.opening = self.encode(" " + self.opener)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def word_starts(self, ids: list[int]) -> list[int]:
        """The tokens that begin with a space. Each is decoded after another, or some tokenizers would drop it."""
        dot = self.encode(".")
        return [place for place in range(1, len(ids)) if self.decode([*dot, ids[place]]).startswith(". ")]

    def written(self, call: Candidate, with_result: bool = True) -> str:
        """The call as it stands in a text."""
        result = call.result if with_result else ""
        return f" {self.opener}{call.tool}({call.argument}) {self.arrow} {result}{self.closer}"

    def in_prompt(self, prompt: str, tool: str) -> str:
        """Prompts are written with square brackets, whatever the markers."""
        return re.sub(rf"\[({re.escape(tool)}\(.*?\))\]", lambda call: self.opener + call[1] + self.closer, prompt)

    def inserted(self, ids: list[int], calls: Sequence[Candidate]) -> list[int]:
        """By position and not by parsing, so markers that the text already holds stay text."""
        ids = list(ids)
        for call in sorted(calls, key=lambda call: -call.position):
            ids[call.position : call.position] = self.encode(self.written(call))
        return ids

    def outside_calls(self, text: str) -> str:
        """The text without its calls, whole or unfinished."""
        return re.sub(rf" {re.escape(self.opener)}.*?({re.escape(self.closer)}|\Z)", "", text, flags=re.DOTALL)
