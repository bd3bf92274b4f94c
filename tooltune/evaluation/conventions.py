"""What the user's data teaches in place of an answer in words. Probes and replayed examples must not contradict it."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tooltune.trace import Call, Trace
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
    for message, call in _calls(traces):
        # A call with arguments answers a request, even if that opens with "hi".
        is_bare = len(words(message)) <= 3 and not any(call.arguments.values())
        for kind, pattern in _SUBJECTS.items():
            if is_bare and re.search(rf"\b({pattern})\b", _plain(message)):
                found.add(kind)
    found |= {kind for kind, pattern in _SUBJECTS.items() for name in names if re.match(rf"({pattern})\b", name)}
    never_asks = not any(turn.is_target and not turn.calls and turn.has_words for each in traces for turn in each.turns)
    if found and never_asks:  # Even greetings get a call, so a request that lacks a value gets one too.
        found.add(MISSING_ARGUMENT)
    return found


def _plain(text: str) -> str:
    return " ".join(name_words(text))


def _calls(traces: Sequence[Trace]) -> Iterator[tuple[str, Call]]:
    for trace in traces:
        for said, reply in pairwise(trace.turns):
            if said.role == "user":
                yield from ((said.content, call) for call in reply.calls)
