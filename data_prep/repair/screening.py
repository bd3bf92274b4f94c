"""Finds where a log is not what the model saw or wrote. No step is trained on that, or after it."""

import re

from tooltune.credentials import Contents
from tooltune.data_prep.ledger import Draft, Ledger
from tooltune.messages.faults import Dropped
from tooltune.trace import Turn

# No model was shown these: LiteLLM, OpenInference, Langfuse, Logfire and Datadog write them.
_OF_A_LOGGER = (
    *("redacted-by-litellm", "litellm_truncated", "__REDACTED__", "<truncated due to size"),
    *("<fully masked due to", "[Scrubbed due to", "[This value has been dropped"),
)
# A tool may cut or mask its own result, and a model may quote that. So these count only where neither can be the case.
_OF_ANYONE = re.compile(
    r"[\[<(]\s*(?:\.\.\.|…)?\s*(?:(?:content|text|message|output|value|[\d,]+ \w+)[ _])?"
    r"(?:redacted|truncated|masked|filtered|scrubbed|omitted|hidden|not serializable|object Object)"
    r"(?:[ _:,]+(?:by|due|for|at|to|after|content|\d)[^\]>)\n]{0,40})?\s*(?:\.\.\.|…)?\s*[\]>)]|\*{3}redacted\*{3}",
    re.IGNORECASE,
)
_MASK = re.compile(r"\W*(?:redacted|masked|scrubbed)\W*|\*{3,}", re.IGNORECASE)
_RESULT_MARK = re.compile(r"(?<!`)<(tool_response|tool_result|function_results?)>(?!`)|\[TOOL_RESULTS\]")
# Each mark has one of these, and most texts have none.
_STEMS = (
    *("redacted", "truncated", "masked", "scrubbed", "filtered", "omitted", "hidden"),
    *("seriali", "dropped", "[object", "***"),
)
_LONGEST_MARK = 80


def screen(draft: Draft, ledger: Ledger) -> None:
    """Turns the steps from the first such place on into history."""
    turns = draft.trace.turns
    for place, turn in enumerate(turns):
        if why := _fault_at(place, turn, turns):
            ledger.refuse(draft, {index: why for index in draft.trace.targets if index >= place})
            return


def _fault_at(place: int, turn: Turn, turns: tuple[Turn, ...]) -> Dropped | None:
    if mark := _mark_in(turn, turns[:place]):
        return Dropped("logger_placeholder", f"a turn of the {turn.role} holds {mark!r}")
    if turn.role == "assistant" and _RESULT_MARK.search(turn.content):
        return Dropped("result_in_reply", "a tool's result stands in the model's words")
    if turn.role != "tool" and place and turns[place - 1].role == "tool":
        asked = next(before for before in reversed(range(place)) if turns[before].role != "tool")
        if place - asked - 1 < len(turns[asked].calls):
            return Dropped("missing_result", f"{len(turns[asked].calls)} calls have {place - asked - 1} results")
    return None


def _mark_in(turn: Turn, earlier: tuple[Turn, ...]) -> str | None:
    text = turn.content
    if turn.calls or turn.thought:
        text = Contents([text, turn.thought, [call.arguments for call in turn.calls]]).text
    if not any(map(text.lower().__contains__, _STEMS)):
        return None
    for mark in _OF_A_LOGGER:
        if mark in text:
            return mark
    whole = turn.content.strip() if len(turn.content) < _LONGEST_MARK else ""
    if whole and (_OF_ANYONE.fullmatch(whole) or _MASK.fullmatch(whole)):
        return whole
    if turn.role == "user":
        return next((match[0] for match in _marks(text[-_LONGEST_MARK:].rstrip(". ")) if _ends_a_cut(match)), None)
    marks = (match[0] for match in _marks(text)) if turn.role == "assistant" else ()
    return next((mark for mark in marks if not any(mark in each.content for each in earlier)), None)


def _marks(text: str) -> list[re.Match[str]]:
    """In round brackets, only a count makes a mark: "(hidden)" and "(truncated)" are ordinary prose."""
    return [match for match in _OF_ANYONE.finditer(text) if match[0][0] != "(" or re.search(r"\d", match[0])]


def _ends_a_cut(match: re.Match[str]) -> bool:
    return match.end() == len(match.string) and "truncated" in match[0].lower()
