"""Pieces that several readers use."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tooltune.messages.calls import read_call, read_calls
from tooltune.messages.faults import BadRecord
from tooltune.messages.literals import DECODER, check_value
from tooltune.trace import Call, Json, Turn

_THINKING = re.compile(r"\s*<(think|thinking|scratch_pad)>(?:(?P<thought>.*?)</\1>\s*)?", re.DOTALL)
# Some templates open the block in the prompt, so the reply only closes it.
_ONLY_CLOSED = re.compile(r"(?P<thought>(?:(?!<think>).)*?)\n</think>\n\s*", re.DOTALL)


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


def with_thought_apart(turn: Turn, repairs: set[str]) -> Turn:
    """A think block that opens an assistant's words is its thought."""
    if turn.role != "assistant":
        return turn
    thinking = _THINKING.match(turn.content) or ("</think>" in turn.content and _ONLY_CLOSED.match(turn.content))
    if not thinking:
        return turn
    if thinking["thought"] is None:
        raise BadRecord("cut_off_reply", "a think block is never closed")
    repairs.add("think_block_to_thought")
    thoughts = dict.fromkeys(filter(None, [turn.thought, thinking["thought"].strip()]))
    return replace(turn, content=turn.content[thinking.end() :], thought="\n".join(thoughts))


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
