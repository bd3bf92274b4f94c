"""Writes the source of a Go template, as lists of lines.

Every line is one action that trims the space before it, so the layout of the source adds nothing to a prompt.
"""

from collections.abc import Mapping

Code = list[str]

_ESCAPES = {"\n": "\\n", "\t": "\\t", '"': '\\"', "\\": "\\\\"}


def quote(text: str) -> str:
    """The text as a Go string. It cannot end the Modelfile's own quotes, nor hold what Ollama's reader drops."""
    escaped = (_ESCAPES.get(char) or (char if " " <= char <= "~" else f"\\U{ord(char):08x}") for char in text)
    return '"' + "".join(escaped) + '"'


def action(source: str) -> Code:
    return [f"{{{{- {source} }}}}"]


def text(literal: str) -> Code:
    return action(quote(literal)) if literal else []


def block(head: str, body: Code) -> Code:
    """Such as `range …` or `define …`, with its end."""
    return [*action(head), *_indented(body), *action("end")]


def cases(branches: Mapping[str, Code], otherwise: Code) -> Code:
    """The code of the first condition that holds. Where all the code is the same, there is nothing to choose."""
    if all(code == otherwise for code in branches.values()):
        return otherwise
    lines: Code = []
    for condition, code in branches.items():
        lines += action(f"{'else if' if lines else 'if'} {condition}") + _indented(code)
    if otherwise:
        lines += action("else") + _indented(otherwise)
    return lines + action("end")


def switch(variable: str, by_value: Mapping[str, Code]) -> Code:
    """Values with the same code share a branch. The first value's code also serves for any value not named."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for value, code in by_value.items():
        groups.setdefault(tuple(code), []).append(quote(value))
    usual, *others = groups
    return cases({f"eq {variable} {' '.join(groups[code])}": list(code) for code in others}, list(usual))


def _indented(code: Code) -> Code:
    return [f"  {line}" for line in code]
