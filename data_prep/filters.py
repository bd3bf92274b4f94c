"""Optional filters. A step that fails one stays as history and is no longer a target."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence

from tooltune.config import Filters
from tooltune.data_prep.ledger import Draft, Ledger
from tooltune.messages.faults import Dropped
from tooltune.messages.tools import are_same
from tooltune.tools.results import is_error
from tooltune.trace import Call, Tool, Trace, Turn
from tooltune.utils.files import dumps
from tooltune.utils.similarity import NUMBER_WORDS, UNSPACED, OverlapIndex, words

# The share of word pairs in common from which two queries count as the same.
NEAR_DUPLICATE = 0.6
# Anyone may ask "What's the weather?", so a query of fewer words is no sign of copying.
MIN_WORDS = 6

_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")


def _identity(call: Call) -> str:
    return json.dumps(call.to_json(), sort_keys=True)


def _repeating(trace: Trace) -> Iterator[int]:
    """The steps that make a call which was already made since the user last spoke."""
    earlier: set[str] = set()
    for index, turn in enumerate(trace.turns):
        if turn.role == "user":
            earlier.clear()
        made = set(map(_identity, turn.calls))
        if made & earlier:
            yield index
        earlier |= made


def _failing(trace: Trace) -> Iterator[int]:
    for index, turn in enumerate(trace.turns):
        results = trace.turns[index + 1 : index + 1 + len(turn.calls)]
        if any(result.role == "tool" and is_error(result.content, result.failed) for result in results):
            yield index


def numbers_in(value: object) -> list[float]:
    """The numbers anywhere in a JSON value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for item in value for number in numbers_in(item)]
    return [value] if isinstance(value, int | float) and not isinstance(value, bool) else []


def _ungrounded(trace: Trace) -> Iterator[int]:
    """The steps that use a number which is in no schema and no earlier turn."""
    seen = _numbers_said(dumps([tool.to_json() for tool in trace.tools]))
    for index, turn in enumerate(trace.turns):
        if any(abs(number) not in seen for number in numbers_in([call.arguments for call in turn.calls])):
            yield index
        seen |= _numbers_said(turn.content)


def _numbers_said(text: str) -> set[float]:
    found = _NUMBER.findall(f"{text} {_THOUSANDS.sub('', text)}")
    said: set[float] = {float(number) for number in found}
    # A long integer is not equal to its float.
    said |= {int(number) for number in found if number.isdigit() and len(number) < 99}
    return said | {NUMBER_WORDS.index(word) for word in set(words(text)) if word in NUMBER_WORDS}


def _word_count(text: str) -> int:
    """Chinese and Japanese put no spaces between words, so two of their characters count as one."""
    return len(words(UNSPACED.sub(" ", text.replace("'", "").replace("’", "")))) + len(UNSPACED.findall(text)) // 2


class TraceFilter:
    """Applies the filters that are turned on, and remembers what it has seen, to find duplicates."""

    def __init__(self, options: Filters, benchmark_queries: Sequence[str] = ()) -> None:
        tests = {
            "repeated_call": (options.repeated_calls, _repeating),
            "error_result": (options.error_results, _failing),
            "ungrounded_number": (options.ungrounded_numbers, _ungrounded),
        }
        self._tests = {reason: test for reason, (wanted, test) in tests.items() if wanted}
        self._seen: set[bytes] | None = set() if options.duplicates else None
        # Those of the last trace, which the next one mostly shares.
        self._tools: tuple[Tool, ...] = ()
        self._tools_text = repr(())
        self._queries = benchmark_queries
        self._index = OverlapIndex(benchmark_queries, 2)

    def is_telling(self, turn: Turn, trace: Trace) -> bool:
        """Whether the user's turn is long enough for a match to be no accident."""
        return _word_count(turn.content) >= MIN_WORDS

    def overlap(self, trace: Trace) -> str | None:
        """The benchmark query that one of the user's turns repeats."""
        for turn in trace.turns if self._queries else ():
            if turn.role == "user" and self.is_telling(turn, trace):
                for index, score in self._index.nearest(turn.content, 1):
                    if score >= NEAR_DUPLICATE:
                        return self._queries[index]
        return None

    def apply(self, draft: Draft, ledger: Ledger) -> None:
        if (query := self.overlap(draft.trace)) is not None:
            ledger.refuse_all(draft, Dropped("bfcl_overlap", f"close to {query!r:.100}"))
        for reason, test in self._tests.items():
            failing = (index for index in test(draft.trace) if draft.trace.turns[index].is_target)
            ledger.refuse(draft, dict.fromkeys(failing, Dropped(reason)))
        if self._seen is not None and draft.trace.targets:
            tools = draft.trace.tools
            if not are_same(tools, self._tools):
                self._tools, self._tools_text = tools, repr(tools)
            text = self._tools_text + repr((draft.trimmed().turns, draft.trace.rejected))
            key = hashlib.sha1(text.encode(), usedforsecurity=False).digest()
            if key in self._seen:
                ledger.refuse_all(draft, Dropped("duplicate"))
            self._seen.add(key)
