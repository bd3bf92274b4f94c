"""From messages to turns: the pieces of a turn are joined, and each result is put beside its call."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from tooltune.messages.calls import LoggedCall
from tooltune.messages.chat import Message
from tooltune.messages.faults import BadRecord
from tooltune.messages.keys import first_of
from tooltune.messages.literals import DECODER
from tooltune.messages.parts import Content, LoggedResult, read_result
from tooltune.trace import Role, Turn

# The ids that a log gives the calls of one turn.
CallIds = tuple[str | None, ...]

_VALUE_KEYS = ("result", "results", "response", "content", "output")


def to_turns(messages: Sequence[Message], repairs: set[str], is_log: bool = True) -> tuple[Turn, ...]:
    """A log is tidied. In a live request, two assistant messages in a row stay two turns unless they are pieces."""
    return tuple(turn for turn, _ in turns_with_ids(messages, repairs, is_log))


def turns_with_ids(messages: Sequence[Message], repairs: set[str], is_log: bool = True) -> list[tuple[Turn, CallIds]]:
    runs = [list(run) for _, run in groupby(_results_apart(messages), key=lambda message: message.role)]
    turns: list[tuple[Turn, CallIds]] = []
    calls: list[LoggedCall] = []
    earlier_ids: set[str | None] = set()
    for number, run in enumerate(runs):
        role = run[0].role
        if role == "assistant":
            results = _results_in(runs[number + 1]) if number + 1 < len(runs) else []
            for message in _joined(
                _each_call_once(run, results, repairs) if is_log else run, len(results), is_log, repairs
            ):
                if is_log and message.stops_to_call and not message.content.calls:
                    raise BadRecord("lost_call", "the finish reason says that a tool was called, and no call is logged")
                earlier_ids.update(logged.id for logged in calls)
                calls = message.content.calls
                turns.append((assistant_turn(message), tuple(logged.id for logged in calls)))
        elif role == "tool":
            results = _one_for_each(_results_in(run), calls, repairs) if is_log else _results_in(run)
            _refuse_late(results, calls, earlier_ids)
            turns += [(turn, ()) for turn in result_turns(results, calls)]
        else:
            speaker: Role = "system" if role == "system" else "user"
            turns += [(Turn(speaker, "\n".join(message.content.words)), ()) for message in run]
    return turns


def assistant_turn(message: Message) -> Turn:
    content = message.content
    calls = tuple(logged.call for logged in content.calls)
    return Turn("assistant", "\n".join(content.words), calls, "\n".join(content.thoughts), message.weight)


def _results_apart(messages: Sequence[Message]) -> list[Message]:
    """Anthropic, Bedrock and Gemini send results inside the user's message, before any words."""
    parted = []
    for message in messages:
        content = message.content
        if not content.results:
            parted.append(message)
        elif message.role in ("assistant", "system"):
            raise BadRecord("unknown_part", f"a result stands in a message of the {message.role}")
        else:
            parted.append(Message("tool", Content(results=content.results)))
            if any(content.words):
                parted.append(Message("user", Content(words=content.words)))
    return parted


def _results_in(run: Sequence[Message]) -> list[LoggedResult]:
    return [result for message in run for result in message.content.results]


def _each_call_once(run: list[Message], results: list[LoggedResult], repairs: set[str]) -> list[Message]:
    """A call that stands twice under one id was made once, unless it has two different results."""
    ids = [logged.id for message in run for logged in message.content.calls if logged.id]
    if len(ids) == len(set(ids)):
        return run
    allowed = Counter(call_id for call_id, _ in {(result.call_id, result.text) for result in results})
    seen: Counter[str] = Counter()
    kept = []
    for message in run:
        calls = []
        for logged in message.content.calls:
            seen[repr(logged)] += 1
            if logged.id and seen[repr(logged)] > max(1, allowed[logged.id]):
                repairs.add("repeated_call_removed")
            else:
                calls.append(logged)
        if calls or not message.content.calls:
            kept.append(replace(message, content=replace(message.content, calls=calls)))
    return kept


def _one_for_each(results: list[LoggedResult], calls: list[LoggedCall], repairs: set[str]) -> list[LoggedResult]:
    """Drops a result that stands twice, and parts one that holds the results of all the calls."""
    if len(results) > len(calls) and all(result.call_id for result in results):
        once = list(dict.fromkeys(results))
        if len(once) == len(calls):
            repairs.add("repeated_result_removed")
            return once
    if len(results) == 1 < len(calls) and not results[0].call_id:
        values = _values_in(results[0].text)
        if len(values) == len(calls):
            repairs.add("joined_results_parted")
            return [_part_of_result(value, calls) for value in values]
    return results


def _values_in(text: str) -> list[Any]:
    """The items of a JSON list, or one JSON value on each line."""
    with suppress(ValueError):
        whole = DECODER.decode(text)
        return whole if isinstance(whole, list) else []
    with suppress(ValueError):
        return [DECODER.decode(line) for line in text.splitlines() if line.strip()]
    return []


def _part_of_result(value: Any, calls: list[LoggedCall]) -> LoggedResult:
    """It may be wrapped with the name of its tool or the id of its call."""
    if not isinstance(value, dict):
        return LoggedResult(read_result(value))
    name = value.get("name") if any(value.get("name") == logged.call.name for logged in calls) else None
    call_id = first_of(value, "tool_call_id", "call_id")
    inside = value.keys() - {"name", "tool_call_id", "call_id", "role"}
    if (name or call_id) and len(inside) == 1 and inside <= set(_VALUE_KEYS):
        value = value[inside.pop()]
    return LoggedResult(read_result(value), call_id, name)


def _joined(run: list[Message], results: int, is_log: bool, repairs: set[str]) -> list[Message]:
    """Assistant messages in a row, with those joined that were one turn."""
    joined = run[:1]
    all_answered = 0 < sum(len(message.content.calls) for message in run) <= results
    for message in run[1:]:
        last = joined[-1]
        pieces = last.piece and message.piece
        announces = bool(message.content.calls) and not last.content.calls
        # Words that are masked must not take the call after them out of training.
        masked_words = not last.content.calls and last.weight < message.weight
        if pieces or (is_log and (announces or all_answered) and not masked_words):
            joined[-1] = _join(last, message)
            if not message.piece:
                repairs.add("split_turn_joined")
        else:
            joined.append(message)
    return joined


def _join(first: Message, second: Message) -> Message:
    content = Content(
        words=[text for text in first.content.words + second.content.words if text],
        thoughts=first.content.thoughts + second.content.thoughts,
        calls=first.content.calls + second.content.calls,
    )
    return Message(
        "assistant",
        content,
        min(first.weight, second.weight),
        second.piece,
        first.stops_to_call or second.stops_to_call,
    )


def _refuse_late(results: list[LoggedResult], calls: list[LoggedCall], earlier_ids: set[str | None]) -> None:
    ids = {None, *(logged.id for logged in calls)}
    for result in results:
        if result.call_id not in ids and result.call_id in earlier_ids:
            raise BadRecord("result_without_call", f"the result of {result.call_id!r:.40} comes after a later turn")


def result_turns(results: list[LoggedResult], calls: list[LoggedCall]) -> list[Turn]:
    """A trace pairs results with calls by order alone. A log pairs them by id, else by name, else by order."""
    return [Turn("tool", result.text, failed=result.failed) for result in _in_call_order(results, calls)]


def _in_call_order(results: list[LoggedResult], calls: list[LoggedCall]) -> list[LoggedResult]:
    if len(calls) < 2 or not results:
        return results
    placed: dict[int, LoggedResult] = {}
    ids = [logged.id for logged in calls]
    # An id that several calls share does not say which is meant.
    telling = [result.call_id if ids.count(result.call_id) == 1 else None for result in results]
    left = _place(results, telling, ids, placed)
    left = _place(left, [result.name for result in left], [logged.call.name for logged in calls], placed)
    free = [place for place in range(len(calls) + len(left)) if place not in placed]
    placed.update(zip(free, left, strict=False))
    if max(placed) >= len(placed):
        raise BadRecord("missing_result", "one of several parallel calls has no result")
    return [placed[place] for place in sorted(placed)]


def _place(
    results: list[LoggedResult],
    marks: Sequence[str | None],
    call_marks: Sequence[str | None],
    placed: dict[int, LoggedResult],
) -> list[LoggedResult]:
    """Puts each result with the first free call that has its mark. Gives the results whose mark no call has."""
    left = []
    for result, mark in zip(results, marks, strict=True):
        if mark is None or mark not in call_marks:
            left.append(result)
            continue
        free = [place for place, each in enumerate(call_marks) if each == mark and place not in placed]
        if not free:
            raise BadRecord("missing_result", "one of several parallel calls has two results")
        placed[free[0]] = result
    return left
