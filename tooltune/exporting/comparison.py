"""Compares an export with its adapter, step by step: the prompt that it is given, and the calls that it makes."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from tooltune.inference.models import LoadedModel
from tooltune.inference.request import Policy, Request
from tooltune.trace import Call, Reply, to_messages
from tooltune.utils.files import dumps
from tooltune.utils.progress import shown

log = logging.getLogger(__name__)

_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\[nrt]")
_WORD = re.compile(r"(?P<number>-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)(?!\w)|\w+|[^\w\s\"'\\,:{}\[\]]")
_PYTHONS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class ReferenceStep:
    """One step, with the adapter's reply. `ids` are training's tokens, and `template_ids` its saved template's."""

    request: Request
    ids: list[int]
    template_ids: list[int]
    reply: Reply

    @property
    def is_comparable(self) -> bool:
        """Two broken replies prove nothing by being equal, and a runtime may mend or refuse one."""
        return self.reply.status == "ok" and self.reply.calls is not None


@dataclass
class Agreement:
    """The counts of one comparison, and the first difference of each kind."""

    steps: int = 0
    same_prompts: int = 0
    # Prompts that say something else, and do not only spell or order it otherwise.
    changed_prompts: int = 0
    compared: int = 0
    same_calls: int = 0
    # As the last two, of the steps where the adapter makes a call.
    calling: int = 0
    same_calling: int = 0
    prompt_difference: str = ""
    call_difference: str = ""

    def add_prompt(self, difference: str, changes_meaning: bool) -> None:
        if not self.prompt_difference or (changes_meaning and not self.changed_prompts):
            self.prompt_difference = difference
        self.steps += 1
        self.same_prompts += not difference
        self.changed_prompts += changes_meaning

    def add_reply(self, wanted: Reply, found: Reply) -> None:
        is_same = found.status == "ok" and found.calls == wanted.calls
        self.compared += 1
        self.same_calls += is_same
        self.calling += bool(wanted.calls)
        self.same_calling += is_same and bool(wanted.calls)
        if not is_same and not self.call_difference:
            given = _shown(found.calls) if found.calls else repr(found.text[:150])
            self.call_difference = f"the adapter gives {_shown(wanted.calls or ())}, and it gives {given}."

    @property
    def calls_summary(self) -> str:
        if not self.calling:
            return f"the check of calls has NOT PASSED, as the model made no call on {self.steps} steps"
        return f"{self.same_calls} of {self.compared} replies have the same calls ({self.calling} make a call)"

    def differences(self) -> list[str]:
        lines = []
        if self.compared < self.steps:
            lines.append(f"Not compared: {self.steps - self.compared} steps where the adapter's reply is broken.")
        if self.prompt_difference:
            kind = "DIFFERS in meaning" if self.changed_prompts else "differs in form only"
            lines.append(f"A prompt {kind}: {self.prompt_difference}")
        if self.call_difference:
            lines.append(f"A reply differs: {self.call_difference}")
        return lines


def references(loaded: LoadedModel, policy: Policy, steps: Sequence[Request]) -> list[ReferenceStep]:
    """Asks the adapter."""
    log.info("Asking the model %d sample steps.", len(steps))
    replies = dict(shown(policy.replies(steps), "Sample steps", "steps", len(steps)))
    return [
        ReferenceStep(
            step, loaded.encode(loaded.fmt.prompt(step.tools, step.turns)), _templated(loaded, step), replies[index]
        )
        for index, step in enumerate(steps)
    ]


def compare_reloaded(loaded: LoadedModel, policy: Policy, wanted: Sequence[ReferenceStep]) -> Agreement:
    """`loaded` is the export, as transformers reads it back."""
    log.info("Checking the export in transformers.")
    agreement = Agreement()
    for reference in wanted:
        differs = _templated(loaded, reference.request) != reference.template_ids
        agreement.add_prompt("the saved tokenizer gives other tokens." if differs else "", differs)
    # In the batches that the adapter had. In 16 bits, other batches round otherwise, and the same weights would differ.
    for _, asked_together in groupby(wanted, key=lambda each: each.request.constraint):
        steps = list(asked_together)
        replies = dict(shown(policy.replies([each.request for each in steps]), "Reloaded", "steps", len(steps)))
        for index, reference in enumerate(steps):
            if reference.is_comparable:
                agreement.add_reply(reference.reply, replies[index])
    return agreement


def _templated(loaded: LoadedModel, step: Request) -> list[int]:
    """The tokens that a program gets from the tokenizer alone."""
    return loaded.tokenizer.apply_chat_template(
        to_messages(step.turns), tools=[tool.as_written() for tool in step.tools] or None, add_generation_prompt=True
    )["input_ids"]


def first_difference(trained: str, rendered: str) -> str:
    start = max(0, len(os.path.commonprefix([rendered, trained])) - 20)
    return f"training has {trained[start : start + 70]!r} where it has {rendered[start : start + 70]!r}."


def means_the_same(first: str, second: str, control_tokens: Sequence[str]) -> bool:
    """Whether two prompts have the same control tokens in the same order, and the same words between them.

    So spaces, quotes, escapes, the order of keys and `3.0` for `3` do not count. A lost default or message does.
    """
    tokens = "|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))) or r"\Z"
    return [*map(_words, re.split(f"({tokens})", first))] == [*map(_words, re.split(f"({tokens})", second))]


def _words(text: str) -> Counter[object]:
    text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else " ", text)
    return Counter(_spelt_plainly(word) for word in _WORD.finditer(text))


def _spelt_plainly(word: re.Match[str]) -> object:
    if not word["number"] or word["number"].lstrip("-").isdigit():
        return _PYTHONS.get(word[0], word[0])
    number = float(word["number"])
    # llama.cpp keeps six digits of a fraction.
    return str(int(number)) if number.is_integer() else f"{number:.6g}"


def _shown(calls: Sequence[Call]) -> str:
    return dumps([call.to_json() for call in calls])[:150]
