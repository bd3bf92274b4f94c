"""Takes each trace through the door: the size limit, halves of surrogate pairs, and secrets."""

import hashlib
import re
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tooltune import credentials
from tooltune.credentials import Contents
from tooltune.data_prep.ledger import Draft, Ledger
from tooltune.data_prep.repair import repaired_turn
from tooltune.messages.faults import BadRecord, Dropped
from tooltune.messages.literals import HALF_PAIR
from tooltune.messages.tools import are_same
from tooltune.redaction import MAX_TEXT_CHARS, REDACTED, VAULT, StandIn, Substitution, placeholder
from tooltune.trace import Tool, Trace, Turn

_BROKEN_CHARACTER = re.compile(f"[\ud800-\udfff]|{HALF_PAIR}")


class Redactor:
    """Numbers the secrets of each trace from 1, so that the same file always gives the same tokens."""

    def __init__(self, ledger: Ledger, redacts: bool = True) -> None:
        self._ledger = ledger
        self._redacts = redacts
        # For each redacted trace, the different traces that became it.
        self._originals: dict[bytes, dict[bytes, int]] = {}
        self._tools: tuple[Tool, ...] = ()
        self._in_tools = Contents(())
        self._secrets_in_tools: list[str] | None = None

    def apply(self, draft: Draft) -> None:
        in_tools, in_turns = self._contents(draft.trace)
        if len(in_tools.text) + len(in_turns.text) > MAX_TEXT_CHARS:
            self._cut(draft)
            in_tools, in_turns = self._contents(draft.trace)
        if any(not each.text.isascii() and _BROKEN_CHARACTER.search(each.text) for each in (in_tools, in_turns)):
            draft.trace = _WholeCharacters({}).trace(draft.trace)
            draft.note("broken_character_replaced")
            in_tools, in_turns = self._contents(draft.trace)
        if self._redacts and draft.trace.targets:
            if self._secrets_in_tools is None:
                self._secrets_in_tools = self.find(in_tools)
            if secrets := list(dict.fromkeys(self._secrets_in_tools + self.find(in_turns))):
                self.hide(draft, secrets)

    def _contents(self, trace: Trace) -> tuple[Contents, Contents]:
        """Of the tools, and of the rest. One trace after another has the same tools, which are searched once."""
        if not are_same(trace.tools, self._tools):
            self._tools, self._in_tools, self._secrets_in_tools = trace.tools, Contents(_tool_texts(trace.tools)), None
        turns = (*trace.turns, trace.rejected) if trace.rejected else trace.turns
        calls = [(call.name, call.arguments) for turn in turns for call in turn.calls]
        return self._in_tools, Contents([trace.id, [(turn.content, turn.thought) for turn in turns], calls])

    def find(self, contents: Contents) -> list[str]:
        return credentials.find(contents)

    def hide(self, draft: Draft, secrets: list[str]) -> None:
        """A call that was valid stays valid: if its schema refuses a placeholder, it gets a dummy of the same shape."""
        trace = draft.trace
        sound = _sound_steps(trace)
        for style in (placeholder, credentials.dummy):
            redacted = Substitution(self.stand_ins(trace, secrets, style)).trace(trace)
            if _sound_steps(redacted) >= sound:
                if redacted != trace:
                    draft.trace = redacted
                    draft.note("api_key_redacted")
                return
        self._ledger.refuse_all(draft, Dropped("secret_in_call", "a tool's schema takes no stand-in for a secret"))

    def stand_ins(self, trace: Trace, secrets: list[str], style: StandIn) -> dict[str, str]:
        """Traces that differ only in their secrets get different numbers, so that they do not become duplicates."""
        blanked = Substitution(dict.fromkeys(secrets, REDACTED)).trace(trace)
        alike = self._originals.setdefault(_hash(blanked), {})
        first = 1 + len(secrets) * alike.setdefault(_hash(trace), len(alike))
        return {secret: style(secret, number) for number, secret in enumerate(secrets, first)}

    def _cut(self, draft: Draft) -> None:
        """Keeps the steps that come before the text passes the limit."""
        turns = draft.trace.turns
        start = len(Contents([_tool_texts(draft.trace.tools), _turn_texts(draft.trace.rejected)]).text)
        sizes = list(accumulate((len(Contents(_turn_texts(turn)).text) for turn in turns), initial=start))[1:]
        end = sum(size <= MAX_TEXT_CHARS for size in sizes)
        why = Dropped("too_long", f"{sizes[-1]:,} characters, over the limit of {MAX_TEXT_CHARS:,}")
        self._ledger.refuse(draft, {index: why for index in draft.trace.targets if index >= end})
        while 0 < end < len(turns) and turns[end].role == turns[end - 1].role == "tool":
            end -= 1  # Parallel calls keep all of their results, or none.
        if end < len(turns):
            draft.note("long_text_removed")
            draft.trace = replace(draft.trace, turns=draft.trace.turns[:end])


class VaultRedactor(Redactor):
    """For tasks and seeds, whose calls may be run: a live tool gets the secret back for its stand-in."""

    def stand_ins(self, trace: Trace, secrets: list[str], style: StandIn) -> dict[str, str]:
        return {secret: VAULT.stand_in(secret, style) for secret in secrets}


class _WholeCharacters(Substitution):
    """No tokenizer takes half of a surrogate pair, even inside a word or a name."""

    def text(self, text: str) -> str:
        return text.replace(HALF_PAIR, "\ufffd").encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    name = text


def _hash(trace: Trace) -> bytes:
    return hashlib.sha1(repr((trace.tools, trace.turns)).encode(), usedforsecurity=False).digest()


def _sound_steps(trace: Trace) -> set[int]:
    sound = set()
    for index in trace.targets:
        try:
            repaired_turn(trace.turns[index], {tool.name: tool for tool in trace.tools}, set())
        except BadRecord:
            continue
        sound.add(index)
    return sound


def _tool_texts(tools: tuple[Tool, ...]) -> list[Any]:
    return [(tool.name, tool.description, tool.schema) for tool in tools]


def _turn_texts(turn: Turn | None) -> list[Any]:
    return [turn.content, turn.thought, [call.arguments for call in turn.calls]] if turn else []
