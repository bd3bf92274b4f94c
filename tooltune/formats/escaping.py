"""Keeps text that quotes a control token, or another marker of the format, from becoming one."""

import re
from collections.abc import Callable, Iterable
from typing import Any

# Stands for the `\u` of an escape while a model's template turns a value into JSON. Unicode reserves both characters.
ESCAPE_MARK = "\ufdd0\ufdd1\ufdd0"


class Escaper:
    def __init__(self, markers: Iterable[str]) -> None:
        self.markers = list(dict.fromkeys(markers))
        self._any = re.compile("|".join(map(re.escape, self.markers)) or "(?!)")

    def prose(self, text: str) -> str:
        """With a space after each marker's first character."""
        return self._replaced(text, lambda first: f"{first} ")

    def json(self, text: str, lead: str = "\\u") -> str:
        """With that character as an escape, so that the JSON parses back unchanged."""
        return self._replaced(text, lambda first: f"{lead}{ord(first):04x}")

    def marked(self, text: str) -> str:
        """For a string that a template will write as JSON. `ESCAPE_MARK` must then be replaced in what it wrote."""
        return self.json(text, ESCAPE_MARK)

    def _replaced(self, text: str, disguise: Callable[[str], str]) -> str:
        if self._any.search(text):
            for marker in self.markers:
                text = text.replace(marker, disguise(marker[0]) + marker[1:])
        return text


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with every string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return value
