"""From messages to turns: the pieces of a turn are joined, and each result is put beside its call."""

from collections.abc import Sequence
from itertools import groupby

from tooltune.messages.calls import LoggedCall
from tooltune.messages.chat import Message
from tooltune.messages.faults import BadRecord
from tooltune.messages.parts import Content, Result
from tooltune.trace import Role, Turn


def to_turns(messages: Sequence[Message], repairs: set[str], join_whole_messages: bool = True) -> tuple[Turn, ...]:
    """Without `join_whole_messages`, two assistant messages in a row stay two turns unless they are pieces."""
    runs = [list(run) for _, run in groupby(_results_apart(messages), key=lambda message: message.role)]
    turns: list[Turn] = []
    calls: list[LoggedCall] = []
    earlier_ids: set[str | None] = set()
    for number, run in enumerate(runs):
        role = run[0].role
        if role == "assistant":
            following = runs[number + 1] if number + 1 < len(runs) else []
            for message in _joined(run, len(_results_in(following)), join_whole_messages, repairs):
                earlier_ids.update(logged.id for logged in calls)
                calls = message.content.calls
                turns.append(assistant_turn(message))
        elif role == "tool":
            results = _results_in(run)
            _refuse_late(results, calls, earlier_ids)
            turns += result_turns(results, calls)
        else:
            speaker: Role = "system" if role == "system" else "user"
            turns += [Turn(speaker, "\n".join(message.content.words)) for message in run]
    return tuple(turns)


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


def _results_in(run: Sequence[Message]) -> list[Result]:
    return [result for message in run for result in message.content.results]


def _joined(run: list[Message], results: int, join_whole_messages: bool, repairs: set[str]) -> list[Message]:
    """Assistant messages in a row, with those joined that were one turn."""
    joined = run[:1]
    all_answered = 0 < sum(len(message.content.calls) for message in run) <= results
    for message in run[1:]:
        last = joined[-1]
        pieces = last.piece and message.piece
        announces = bool(message.content.calls) and not last.content.calls
        # Words that are masked must not take the call after them out of training.
        masked_words = not last.content.calls and last.weight < message.weight
        if pieces or (join_whole_messages and (announces or all_answered) and not masked_words):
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
    return Message("assistant", content, min(first.weight, second.weight), second.piece)


def _refuse_late(results: list[Result], calls: list[LoggedCall], earlier_ids: set[str | None]) -> None:
    ids = {None, *(logged.id for logged in calls)}
    for result in results:
        if result.call_id not in ids and result.call_id in earlier_ids:
            raise BadRecord("result_without_call", f"the result of {result.call_id!r:.40} comes after a later turn")


def result_turns(results: list[Result], calls: list[LoggedCall]) -> list[Turn]:
    """A trace pairs results with calls by order alone. A log pairs them by id, else by name, else by order."""
    return [Turn("tool", result.text, failed=result.failed) for result in _in_call_order(results, calls)]


def _in_call_order(results: list[Result], calls: list[LoggedCall]) -> list[Result]:
    if len(calls) < 2 or not results:
        return results
    placed: dict[int, Result] = {}
    left = _place(results, [result.call_id for result in results], [logged.id for logged in calls], placed)
    left = _place(left, [result.name for result in left], [logged.call.name for logged in calls], placed)
    free = [place for place in range(len(calls) + len(left)) if place not in placed]
    placed.update(zip(free, left, strict=False))
    if max(placed) >= len(placed):
        raise BadRecord("missing_result", "one of several parallel calls has no result")
    return [placed[place] for place in sorted(placed)]


def _place(
    results: list[Result], marks: Sequence[str | None], call_marks: Sequence[str | None], placed: dict[int, Result]
) -> list[Result]:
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
