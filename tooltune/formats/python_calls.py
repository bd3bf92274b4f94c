"""Reads calls that are written as in Python: `[look(city='Oslo', days=3), wait()]`.

Templates write names that Python would not take, such as `from` or `get-time`, so only the values go to Python.
"""

import re

from tooltune.formats.arguments import literal_value
from tooltune.trace import Call, Json

_NAME = re.compile(r"[\s,]*([^\s(),=]+)\(")
_KEY = re.compile(r"\s*([^\s(),=]+)=")
_PIECE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|.""", re.DOTALL)


def read_python_calls(text: str) -> list[Call]:
    """Raises `ValueError` for anything but calls with named, literal arguments."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1].strip()
    calls = []
    place = 0
    while place < len(text):
        name = _NAME.match(text, place)
        if not name:
            raise ValueError("not a call")
        arguments, place = _arguments(text, name.end())
        calls.append(Call(name[1], arguments))
    return calls


def _arguments(text: str, place: int) -> tuple[Json, int]:
    """The arguments that start at `place`, and the place after their closing bracket."""
    arguments = {}
    while not text.startswith(")", place):
        key = _KEY.match(text, place)
        if not key:
            raise ValueError("not a named argument")
        end = _end_of_value(text, key.end())
        # Some templates leave a string's line breaks as they are.
        arguments[key[1]] = literal_value(text[key.end() : end].strip().replace("\n", "\\n"))
        place = end + 1 if text[end] == "," else end
    return arguments, place + 1


def _end_of_value(text: str, place: int) -> int:
    depth = 0
    for piece in _PIECE.finditer(text, place):
        if depth == 0 and piece[0] in (",", ")"):
            return piece.start()
        if piece[0] in ("[", "{", "("):
            depth += 1
        elif piece[0] in ("]", "}", ")"):
            depth -= 1
    raise ValueError("the call is not closed")
