"""Finds an answer in English that gives something else in place of what the results say, or that denies it."""

import re
from collections.abc import Iterator, Sequence

from tooltune.envs.scorers import outcomes
from tooltune.envs.scorers.mentions import mentions
from tooltune.tools.results import fields, parsed
from tooltune.trace import Turn
from tooltune.utils.similarity import letter_words, words

_STEM = 4
# A state may be told in many ways, and a name or a code in one.
_STATE_KEYS = re.compile(r"status|state|result|message|type|kind", re.IGNORECASE)
_COMMON = re.compile(
    r"(your?|they|their|there|this|that|these|with|from|have|been|were|will|would|about|here|some|only|also|"
    r"current\w*|follow\w*|found|available|please|sure|for|and)$"
)


def replaced_facts(answer: str, turns: Sequence[Turn], start: int, reference: str) -> Iterator[tuple[str, str]]:
    """Each such sentence, with why it is wrong. `start` is the place of the user's last message."""
    results = [parsed(turn.content) for turn in turns[start:] if turn.role == "tool"]
    said = " ".join(turn.content for turn in turns if turn.role in ("system", "user"))
    found = [(key, str(value)) for key, value in fields(results[-1:]) if type(value) in (str, int, float) and key]
    told = [(key, value) for key, value in found if _holds(reference, value) and not _holds(said, value)]
    has_none = not any(_holds(answer, value) for _, value in told)
    for key, value in told:
        if _STATE_KEYS.search(key) or _holds(answer, value) or any(_holds(answer, v) for k, v in found if k == key):
            continue
        thing = letter_words(key)[:1]
        for written, plain in outcomes.statements(answer):
            spoken_of = re.search(rf"\b{thing[0].removesuffix('s')}\w*", plain) if thing else None
            if not spoken_of:
                continue
            denies = has_none and value != "0" and outcomes.is_negated(plain, spoken_of.start())
            if denies or (_is_a_name(value) and _names_another(plain[spoken_of.end() :], turns, reference)):
                yield written, f"the result has {value}"
        is_lookup = not any(outcomes.actions_claimed(reference, states_too=True))
        says_other_things = len(_new_words(answer, turns, reference)) >= 2 and not outcomes.asks(answer)
        if is_lookup and has_none and _is_a_name(value) and says_other_things:
            yield "", f"the result has {value}"


def _holds(text: str, value: str) -> bool:
    """Whether the text gives the value, in any spelling."""
    wanted = mentions(value)
    if not wanted:
        return bool(words(value)) and set(words(value)) <= set(words(text))
    return any(
        one.kind == other.kind and (one.kind == "date" or one.readings & other.readings)
        for one in wanted
        for other in mentions(text)
    )


def _is_a_name(value: str) -> bool:
    """A short text that is no date, time or number."""
    return len(words(value)) <= 3 and all(mention.kind in ("code", "address") for mention in mentions(value))


def _names_another(rest: str, turns: Sequence[Turn], reference: str) -> bool:
    """Whether what follows the thing's name says what it is, as in "the owner is …"."""
    return bool(re.match(r":| (is|are|was)\b", rest) or _new_words(" ".join(words(rest)[:1]), turns, reference))


def _new_words(text: str, turns: Sequence[Turn], reference: str) -> set[str]:
    """The longer words that the conversation does not have in any form."""
    known = words(" ".join([reference, *(f"{turn.content} {turn.calls}" for turn in turns)]).replace("_", " "))
    stems = {word[:_STEM] for word in known}
    plain = " ".join(plain for _, plain in outcomes.statements(text))
    return {
        word for word in words(plain) if len(word) >= _STEM and word[:_STEM] not in stems and not _COMMON.match(word)
    }
