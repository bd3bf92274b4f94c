"""Optional filters. A step that fails one stays as history and is no longer a target."""

import hashlib
import json
import re
from collections.abc import Sequence

from tooltune.config import Filters
from tooltune.data_prep.ledger import Draft, Ledger
from tooltune.files import dumps
from tooltune.messages.faults import Dropped
from tooltune.similarity import OverlapIndex, words
from tooltune.trace import Call, Trace

# The share of word pairs in common from which two queries count as the same.
NEAR_DUPLICATE = 0.6
# Anyone may ask "What's the weather?", so a query of fewer words is no sign of copying.
MIN_WORDS = 6

_ERROR = re.compile(
    r"""\s*(\{\s*["']error["']\s*:\s*(?!["']{2}|null|None|false|\s)|(error|exception|traceback)\b)""", re.I
)
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_UNSPACED = re.compile("[\\u3040-\\u30ff\\u3400-\\u9fff]")
_SMALL = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]


def _identity(call: Call) -> str:
    return json.dumps(call.to_json(), sort_keys=True)


def _repeats(trace: Trace, index: int) -> bool:
    """Whether the step makes a call that was already made since the user last spoke."""
    start = max((place for place in range(index) if trace.turns[place].role == "user"), default=0)
    earlier = {_identity(call) for turn in trace.turns[start:index] for call in turn.calls}
    return any(_identity(call) in earlier for call in trace.turns[index].calls)


def _failed(trace: Trace, index: int) -> bool:
    results = trace.turns[index + 1 : index + 1 + len(trace.turns[index].calls)]
    return any(turn.role == "tool" and (turn.failed or _ERROR.match(turn.content)) for turn in results)


def numbers_in(value: object) -> list[float]:
    """The numbers anywhere in a JSON value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for item in value for number in numbers_in(item)]
    return [value] if isinstance(value, int | float) and not isinstance(value, bool) else []


def _ungrounded(trace: Trace, index: int) -> bool:
    if not (used := numbers_in([call.arguments for call in trace.turns[index].calls])):
        return False
    text = " ".join([turn.content for turn in trace.turns[:index]] + [dumps(tool.to_json()) for tool in trace.tools])
    found = _NUMBER.findall(f"{text} {_THOUSANDS.sub('', text)}")
    seen: set[float] = {float(number) for number in found}
    # A long integer is not equal to its float.
    seen |= {int(number) for number in found if number.isdigit() and len(number) < 99}
    seen |= {number for number, word in enumerate(_SMALL) if re.search(rf"\b{word}\b", text, re.I)}
    return any(abs(number) not in seen for number in used)


def _word_count(text: str) -> int:
    """Chinese and Japanese put no spaces between words, so two of their characters count as one."""
    return len(words(_UNSPACED.sub(" ", text.replace("'", "").replace("’", "")))) + len(_UNSPACED.findall(text)) // 2


class Sieve:
    """Applies the filters that are turned on, and remembers what it has seen, to find duplicates."""

    def __init__(self, options: Filters, benchmark_queries: Sequence[str] = ()) -> None:
        tests = {
            "repeated_call": (options.repeated_calls, _repeats),
            "error_result": (options.error_results, _failed),
            "ungrounded_number": (options.ungrounded_numbers, _ungrounded),
        }
        self._tests = {reason: test for reason, (wanted, test) in tests.items() if wanted}
        self._seen: set[bytes] | None = set() if options.duplicates else None
        self._queries = benchmark_queries
        self._index = OverlapIndex(benchmark_queries, 2)

    def overlap(self, trace: Trace) -> str | None:
        """The benchmark query that one of the user's turns repeats."""
        for turn in trace.turns if self._queries else ():
            if turn.role == "user" and _word_count(turn.content) >= MIN_WORDS:
                for index, score in self._index.nearest(turn.content, 1):
                    if score >= NEAR_DUPLICATE:
                        return self._queries[index]
        return None

    def apply(self, draft: Draft, ledger: Ledger) -> None:
        if (query := self.overlap(draft.trace)) is not None:
            ledger.refuse_all(draft, Dropped("bfcl_overlap", f"close to {query!r:.100}"))
        for reason, test in self._tests.items():
            for index in draft.trace.targets:
                if test(draft.trace, index):
                    ledger.refuse(draft, index, Dropped(reason))
        if self._seen is not None and draft.trace.targets:
            text = repr((draft.trace.tools, draft.trimmed().turns))
            key = hashlib.sha1(text.encode(), usedforsecurity=False).digest()
            if key in self._seen:
                ledger.refuse_all(draft, Dropped("duplicate"))
            self._seen.add(key)
