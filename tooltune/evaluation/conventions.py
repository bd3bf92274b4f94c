"""What the user's data teaches in place of an answer in words. Probes and replayed examples must not contradict it."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tooltune.trace import Trace
from tooltune.utils.similarity import name_words, words

THANKS = "thanks"
SMALL_TALK = "small talk"
MISSING_ARGUMENT = "missing argument"

_SUBJECTS = {
    THANKS: r"thank\w*|thx|cheers|gratitude|(good)?bye|farewell|end (the )?(call|chat|conversation)",
    SMALL_TALK: r"greet\w*|hello|hi|hey|good (morning|afternoon|evening)|small ?talk|chit ?chat",
}
# The name of a tool that takes whatever no other fits, or that carries every reply.
_CATCH_ALL = re.compile(
    r"\b(unclear|fallback|out of (scope|domain)|(unknown|no|other) (intent|action|request)|(respond|reply) to user"
    r"|final answer)\b|^(respond|reply|say|speak|answer|unknown|other|none)$"
)


def answered_by_a_call(traces: Sequence[Trace]) -> set[str]:
    """Which of `THANKS`, `SMALL_TALK` and `MISSING_ARGUMENT` this data replies to with a call."""
    names = {_plain(tool.name) for trace in traces for tool in trace.tools}
    found = set(_SUBJECTS) if any(map(_CATCH_ALL.search, names)) else set()
    found |= {kind for trace in traces for kind in _courtesies_with_a_call(trace)}
    found |= {kind for kind, pattern in _SUBJECTS.items() for name in names if re.match(rf"({pattern})\b", name)}
    if found and not any(map(_answers_in_words, traces)):
        found.add(MISSING_ARGUMENT)  # Even greetings get a call, so a request that lacks a value gets one too.
    return found


def habits(trace: Trace) -> set[str]:
    """What the trace's replies show of the data's conventions. A sample of the data needs one trace for each."""
    endings = {"answers in words": _answers_in_words(trace), "ends with an answer": trace.ends_with_answer}
    return {*_courtesies_with_a_call(trace), *(habit for habit, is_shown in endings.items() if is_shown)}


def _answers_in_words(trace: Trace) -> bool:
    return any(turn.is_target and not turn.calls and turn.has_words for turn in trace.turns)


def _plain(text: str) -> str:
    return " ".join(name_words(text))


def _courtesies_with_a_call(trace: Trace) -> Iterator[str]:
    for said, reply in pairwise(trace.turns):
        # A call with arguments answers a request, even if that opens with "hi".
        is_bare = any(not any(call.arguments.values()) for call in reply.calls)
        if said.role == "user" and is_bare and len(words(said.content)) <= 3:
            message = _plain(said.content)
            yield from (kind for kind, pattern in _SUBJECTS.items() if re.search(rf"\b({pattern})\b", message))
