"""Reads a reply in a model's own form: its thought, its words and its calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tooltune.formats import tagged
from tooltune.formats.base import to_call
from tooltune.formats.families import LLAMA, Family
from tooltune.trace import Reply, Tool


@dataclass(frozen=True)
class ReplyReader:
    family: Family
    # Whether a reply may start with a thought, and whether the prompt has already opened one.
    thinks: bool
    opens_thought: bool
    # The first edition read a thought that is never closed as the reply.
    needs_closed_thought: bool = True

    def parse(self, text: str, tools: Sequence[Tool]) -> Reply:
        family = self.family
        thought, body = self._split(text)
        if body is None:
            return Reply(text, None, thought=thought)
        try:
            words, found = family.read(body.removeprefix(family.answer_lead), tools)
            calls = tuple(replace(to_call(call.to_json()), quoted=call.quoted) for call in found)
        except (ValueError, RecursionError):
            return Reply(text, None, thought=thought)
        unread = family is not LLAMA and family.opener in words
        unclosed = calls and family.closer not in body.rpartition(family.opener)[2]
        if unread or unclosed:
            return Reply(text, None, thought=thought)
        return Reply(text, calls, words.strip(), thought)

    def words_so_far(self, text: str) -> str:
        """The part of an unfinished reply that is certain to start its answer in words."""
        family = self.family
        opener = family.thought[0]
        body = self._split(text)[1]
        if body is None or opener.startswith(body[: len(opener)]) or family.turn_lead.startswith(body):
            return ""
        if not body.startswith(family.answer_lead):
            return ""
        if family is LLAMA:
            is_call = body.startswith(("{", tagged.PYTHON_TAG)) or tagged.PYTHON_TAG.startswith(body)
            return "" if is_call else body.strip()
        return tagged.words_before(family.opener, body.removeprefix(family.answer_lead))

    def _split(self, text: str) -> tuple[str, str | None]:
        """The thought, and the rest. There is no rest while the thought is open."""
        opener, closer = self.family.thought
        text = text.lstrip().removeprefix(self.family.turn_lead)
        if not self.thinks:
            return "", text
        opened = self.opens_thought or text.startswith(opener)
        thought, closed, rest = text.partition(closer)
        # A call that comes first may quote the closing tag.
        if closed and (opened or self.family.opener not in thought):
            return thought.removeprefix(opener).strip(), rest.lstrip()
        if opened and self.needs_closed_thought:
            return text.removeprefix(opener).strip(), None
        return "", text
