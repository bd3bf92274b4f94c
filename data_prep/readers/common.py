"""Pieces that several readers use."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tooltune.data_prep.readers.thoughts import with_thought_apart
from tooltune.messages.calls import read_call, read_calls
from tooltune.messages.faults import BadRecord
from tooltune.messages.literals import DECODER, check_value
from tooltune.trace import Call, Json, Turn


def call_of(value: Json, repairs: set[str]) -> Call:
    """For formats whose calls have no ids."""
    return read_call(value, repairs).call


def calls_of(value: Any, repairs: set[str]) -> tuple[Call, ...]:
    return tuple(logged.call for logged in read_calls(value, repairs))


def json_values(text: str) -> tuple[list[Any], str]:
    """The JSON values that stand one after another at the start of the text, with lists opened; and the rest."""
    values: list[Any] = []
    while (text := text.lstrip()).startswith(("{", "[")):
        value, end = DECODER.raw_decode(text)
        values += check_value(value) if isinstance(value, list) else [check_value(value)]
        text = text[end:]
    return values, text


def tidied(turns: Iterable[Turn], repairs: set[str]) -> Iterator[Turn]:
    """Sets think blocks apart, and keeps a greeting before the user has spoken as history."""
    asked = False
    for turn in turns:
        asked |= turn.role == "user"
        if turn.is_target and not asked:
            repairs.add("greeting_not_trained")
            turn = replace(turn, weight=0)
        yield with_thought_apart(turn, repairs)


def system_turns(text: str) -> tuple[Turn, ...]:
    """One system turn, or none if there is nothing to say."""
    return (Turn("system", text),) if text else ()


def check_order(turns: tuple[Turn, ...]) -> None:
    """Raises unless there is a step to train on, after the user has spoken, and each result follows a call."""
    if not any(turn.role == "user" for turn in turns) and any(turn.role == "assistant" for turn in turns):
        raise BadRecord("no_query", "the user never speaks")
    first = next((index for index, turn in enumerate(turns) if turn.is_target), None)
    if first is None:
        raise BadRecord("no_target", "no assistant turn to train on")
    if not any(turn.role == "user" and turn.content.strip() for turn in turns[:first]):
        raise BadRecord("no_query", "no user turn before the first target")
    for before, turn in zip((None, *turns), turns, strict=False):
        if turn.role == "tool" and not (before and (before.calls or before.role == "tool")):
            raise BadRecord("result_without_call", "a tool result follows no call")
