"""Whether a message fits its plan. These checks need no model, so they hold for any teacher."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tooltune.datagen.synthesis.arguments import Argument
from tooltune.datagen.synthesis.knowledge import Knowledge
from tooltune.datagen.synthesis.plan import Detail, Exchange, Move
from tooltune.datagen.synthesis.text import (
    as_text,
    fields,
    identifiers,
    looks_like_json,
    mentions,
    telling,
    to_repeat,
    without,
)
from tooltune.datagen.synthesis.toolbox import Action

_NEGATION = re.compile(r"\b(no|not|never|without|cannot|unable|off|false)\b|n['’]t\b", re.IGNORECASE)
_FAILURE = re.compile(r"\b(not|no|cannot|unable|fail\w*|error|invalid|unknown)\b|n['’]t\b", re.IGNORECASE)
_REFUSAL = re.compile(r"\b(cannot|unable|not able|can['’]t|don['’]t have)\b", re.IGNORECASE)
_POINTER = re.compile(r"\b(it|its|that|this|the|their|them|they|his|her|same|those|there|too|also)\b", re.IGNORECASE)
_FIRST = re.compile(r"\b(first|top|latest|newest|most recent)\b", re.IGNORECASE)
# Left over from a brief, or a place for a value that was not filled in.
_NOT_A_MESSAGE = re.compile(
    r"\n|ask to\b|\b(Done|Tried|Result|Mention|Missing|Decline|for):|do not give|[\[\]{}<>()]", re.IGNORECASE
)
_QUOTED = re.compile(r'["“][^"”]*\w[^"”]*["”]|(?<!\w)\'[^\']*\w[^\']*\'(?!\w)')
# A weak teacher often writes the user's message as if the thing were done, or as if it were the assistant.
_STATES = re.compile(r"\b(is|are|was|were|been|exists?)\b|\w{3}ed([.!]|$)|^\w{3,}ing |for \w+ing\b", re.IGNORECASE)
_ASKS = re.compile(
    r"\?|\b(please|pls|kindly|needs?|want|like|wish|request|should|can|could|if|whether|what|which|who|how|it)\b",
    re.IGNORECASE,
)
_AS_ASSISTANT = re.compile(
    r"\b(I['’]ll|I will|I['’]m here|here to help|help you|you (should|need|want))\b", re.IGNORECASE
)
_YOURS = re.compile(r"\byour\b(?! (help|time|assistance))", re.IGNORECASE)


@dataclass(frozen=True)
class Fault:
    reason: str
    detail: str = ""


class Checks:
    """`spare_words` is how many words a message may have that neither the plan nor the tools account for.

    A weak teacher's own words are where it invents. One that also judges may have any number.
    """

    def __init__(self, knowledge: Knowledge, spare_words: int) -> None:
        self._known = knowledge
        self._spare_words = spare_words

    def of_user(self, text: str, exchange: Exchange, earlier: str) -> Fault | None:
        """`earlier` is all the text of the conversation so far."""
        return next(self._user_faults(text, exchange, earlier), None)

    def of_assistant(self, text: str, exchange: Exchange, earlier: str) -> Fault | None:
        return next(self._assistant_faults(text, exchange, earlier), None)

    def _user_faults(self, text: str, exchange: Exchange, earlier: str) -> Iterator[Fault]:
        rest = without(text, exchange.values)
        if not text or _NOT_A_MESSAGE.search(rest):
            yield Fault("not_a_message", "it is empty, cut off, or a copy of the brief")
        if _AS_ASSISTANT.search(rest):
            yield Fault("not_a_message", "it speaks as the assistant")
        if exchange.move is Move.OFF_TOPIC and text.startswith(("The ", "A ", "An ")) and "?" not in text:
            yield Fault("wrong_request", "it states something, and asks for nothing")
        if exchange.move in (Move.OFF_TOPIC, Move.CHAT):
            if tool := self._known.wordings.names_another([], text):
                yield Fault("wrong_request", f"it may ask for {tool}")
            return
        if _YOURS.search(rest):
            yield Fault("not_a_message", "it speaks as the assistant")
        for detail in exchange.details:
            if not _is_said(detail, text):
                yield Fault("ungrounded_argument", f"{detail.argument.full_name} is not in the user's words")
        yield from self._other_values(rest, exchange, earlier)
        if exchange.move in (Move.REQUEST, Move.FOLLOW_UP):
            yield from self._other_requests(rest, exchange)
        expected = self._known.wordings.vocabulary(exchange.tools) | telling(" ".join(w.goal for w in exchange.wishes))
        spare = self._spare_words // 2 if exchange.missing else self._spare_words
        if len(own := telling(rest) - expected) > spare:
            yield Fault("invented_value", f"it brings in: {', '.join(sorted(own))}")

    def _other_values(self, rest: str, exchange: Exchange, earlier: str) -> Iterator[Fault]:
        """A value that the calls would have had to use."""
        for value in [*identifiers(rest), *_QUOTED.findall(rest)]:
            if not mentions(earlier, value.strip("\"'“”")):
                yield Fault("invented_value", f"{value} is not in the plan")
        purposes = " ".join(self._known.wordings.goals[tool][0] for tool in exchange.tools)
        used = [as_text(value) for action in exchange.actions for value in action.call.arguments.values()]
        for argument in (each for tool in exchange.tools for each in self._known.toolbox.arguments[tool]):
            for choice in (as_text(each) for each in argument.choices if not isinstance(each, bool)):
                words = [choice, argument.meanings.get(choice, choice)]
                if choice not in used and any(mentions(rest, each) and not mentions(purposes, each) for each in words):
                    yield Fault("invented_value", f"{argument.full_name}={choice} is not in the plan")

    def _other_requests(self, rest: str, exchange: Exchange) -> Iterator[Fault]:
        wordings = self._known.wordings
        if _STATES.search(rest) and not _ASKS.search(rest):
            yield Fault("wrong_request", "it states something, and asks for nothing")
        for wish in exchange.wishes:
            has_own_choice = any(wordings.belongs_to_one_tool(detail.argument) for detail in wish.details)
            if not has_own_choice and not wordings.is_asked_for(wish.tool, wish.goal, rest):
                yield Fault("wrong_request", f"it does not ask for {wish.tool}")
            if wish.referred and not wish.is_implied and not _POINTER.search(rest):
                yield Fault("ungrounded_argument", "it does not point to what was spoken of")
            if any("first" in how for how in wish.referred.values()) and not _FIRST.search(rest):
                yield Fault("ungrounded_argument", "it does not say which of the results is meant")
        if tool := wordings.names_another(exchange.tools, rest):
            yield Fault("wrong_request", f"it may also ask for {tool}")

    def _assistant_faults(self, text: str, exchange: Exchange, earlier: str) -> Iterator[Fault]:
        known = [value for action in exchange.actions for _, value in fields(action.result)] + exchange.values
        rest = without(text, known)
        if not text or _NOT_A_MESSAGE.search(re.sub("[()]", "", rest)):
            yield Fault("not_a_message", "it is empty, cut off, or a copy of the brief")
        choices = " ".join(map(as_text, exchange.missing.choices if exchange.missing else ()))
        for value in identifiers(text):
            if value.casefold() not in f"{earlier} {choices}".casefold():
                yield Fault("untrue_answer", f"{value} is in no result")
        if exchange.move is Move.OFF_TOPIC and not _REFUSAL.search(text):
            yield Fault("untrue_answer", "it does not decline")
        if exchange.missing and not self._asks_for(exchange.missing, exchange, text):
            yield Fault("untrue_answer", f"it does not ask for the {exchange.missing.label}")
        if exchange.actions:
            yield from _untrue_to_results(text, rest, exchange)
            yield from self._unmentioned_deeds(text, exchange.to_report)
        expected = telling(f"{earlier} {choices}") | self._known.wordings.vocabulary(exchange.tools)
        if len(own := telling(text) - expected) > self._spare_words:
            yield Fault("untrue_answer", f"it brings in: {', '.join(sorted(own))}")

    def _unmentioned_deeds(self, text: str, actions: list[Action]) -> Iterator[Fault]:
        """Of several tools, one that only says "ok" is told by its words, or by a value that it alone was given."""
        for action in actions:
            others = [each for each in actions if each.call.name != action.call.name]
            if not others or to_repeat(action.result):
                continue
            theirs = " ".join(f"{as_text(each.call.arguments)} {each.result}" for each in others)
            own = [value for value in action.call.arguments.values() if not mentions(theirs, value)]
            is_named = self._known.wordings.is_asked_for(action.call.name, "", text)
            if not is_named and not any(mentions(text, value) for value in own):
                yield Fault("untrue_answer", f"it leaves out {action.call.name}")

    def _asks_for(self, missing: Argument, exchange: Exchange, text: str) -> bool:
        """Where the tools have one argument, the question need not use its name."""
        is_alone = sum(len(self._known.toolbox.arguments[tool]) for tool in exchange.tools) == 1
        is_named = telling(missing.label) <= telling(text)
        return text.endswith("?") and (is_named or (is_alone and text.startswith(("What", "Which"))))


def _is_said(detail: Detail, text: str) -> bool:
    if isinstance(detail.words, bool):
        is_named = bool(telling(detail.argument.label) & telling(text))
        return is_named and detail.words != bool(_NEGATION.search(text))
    return all(mentions(text, value) for value in detail.spelled_out)


def _untrue_to_results(text: str, rest: str, exchange: Exchange) -> Iterator[Fault]:
    if exchange.failure:
        if not _FAILURE.search(text):
            yield Fault("untrue_answer", "it does not say that the call failed")
        return
    results = " ".join(action.result for action in exchange.to_report)
    if _FAILURE.search(rest) and not re.search(r"\b(no|not|none|nothing|false|null|0)\b|\[\]", results, re.IGNORECASE):
        yield Fault("untrue_answer", "it denies what the results do not")
    for action in exchange.to_report:
        if left_out := _not_reported(action, text):
            yield Fault("untrue_answer", f"it leaves out {left_out}")


def _not_reported(action: Action, text: str) -> str | None:
    if wanted := to_repeat(action.result):
        return next((value for value in wanted if not mentions(text, value)), None)
    if looks_like_json(action.result) and len(fields(action.result)) <= 1:
        return None
    found = telling(action.result)
    return None if not found or found & telling(text) else "the result"
