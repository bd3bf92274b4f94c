"""Calls as JSON between `<tool_call>` tags, and as Llama 3's bare JSON: how they are read, and their grammars."""

import re
from collections.abc import Sequence

from tooltune.formats.base import DECODER, TokenId, to_call
from tooltune.formats.grammar import Constraint, Rules
from tooltune.trace import Call, Tool

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
PYTHON_TAG = "<|python_tag|>"


def read_tagged(text: str) -> tuple[str, list[Call]]:
    """The words and the calls. A call is read as JSON and not up to the closing tag, which a string may quote."""
    words, opened, rest = text.partition(OPEN)
    calls = []
    while opened:
        rest = rest.lstrip()
        value, end = DECODER.raw_decode(rest)
        between, closed, rest = rest[end:].partition(CLOSE)
        if between.strip() or not closed:
            raise ValueError("the call is not closed")
        calls.append(to_call(value))
        more, opened, rest = rest.partition(OPEN)
        words += more
    return words, calls


def read_bare(text: str) -> tuple[str, list[Call]]:
    """The words, or else the calls."""
    if not text.startswith(("{", PYTHON_TAG)):
        return text, []
    rest = text.removeprefix(PYTHON_TAG).lstrip()
    calls = []
    while rest:
        value, end = DECODER.raw_decode(rest)
        calls.append(to_call(value, "parameters" if isinstance(value, dict) and "parameters" in value else "arguments"))
        rest = re.sub(r"^[\s;]+", "", rest[end:])
    return "", calls


def words_before(marker: str, text: str) -> str:
    """The text before the marker, less an ending that may yet turn into it."""
    words = text.partition(marker)[0]
    held = next((size for size in range(len(marker), 0, -1) if words.endswith(marker[:size])), 0)
    return words[: len(words) - held].strip()


def bare_grammar(tools: Sequence[Tool], constraint: Constraint) -> str:
    rules = Rules()
    call = rules.call(tools, constraint, "parameters")
    options = [call] if call else []
    if not constraint.must_call:
        options.append(r"/\s*[^\s{](.|\n)*/")
    return rules.lark(" | ".join(options))


def tagged_grammar(tools: Sequence[Tool], constraint: Constraint, token_id: TokenId, thinks: bool = False) -> str:
    """Words, then calls. With `thinks`, a thought may come first."""
    rules = Rules()

    def marker(text: str) -> str:
        token = token_id(text)
        return f'"{text}"' if token is None else f"<[{token}]>"

    def words() -> str:
        return rules.lexeme(rf'/(.|\n)+/ & ~(/(.|\n)*/ "{OPEN}" /(.|\n)*/)')

    call = rules.call(tools, constraint, "arguments")
    options = [] if constraint.must_call else [words()]
    if call:
        rest = rf'"\n" {call} "\n" {marker(CLOSE)}'
        if constraint.parallel:
            rest += rf' ("\n" {marker(OPEN)} {rest})*'
        if constraint.must_call:
            options.append(rf"/\s+/? {marker(OPEN)} {rest}")
        elif token_id(OPEN) is not None:
            options.append(f"{options[0]}? {marker(OPEN)} {rest}")
        else:
            options.append(rules.add(rf'/(.|\n)*/ "{OPEN}"', lazy=True) + " " + rest)
    thinking = ""
    if thinks and token_id("</think>") is not None:
        thinking = f"({marker('<think>')}? {words()}? {marker('</think>')})? "
    return rules.lark(f"{thinking}({' | '.join(options)})")
