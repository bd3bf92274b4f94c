"""Drafts a tool list from calls, for logs that have none. Only names and types are taken, never a value."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tooltune.schema import JSON_TYPES
from tooltune.trace import Call, Json, Tool


class _Shape:
    """What the values in one place had in common."""

    def __init__(self) -> None:
        self._types: Counter[str] = Counter()
        self._properties: dict[str, _Shape] = {}
        self._items: _Shape | None = None

    def add(self, value: Any) -> None:
        self._types[JSON_TYPES[type(value)]] += 1
        if isinstance(value, dict):
            for name, item in value.items():
                self._properties.setdefault(name, _Shape()).add(item)
        elif isinstance(value, list):
            for item in value:
                self._items = self._items or _Shape()
                self._items.add(item)

    def schema(self) -> Json:
        """A property is required if every object had it."""
        kinds = [kind for kind in self._types if kind != "integer" or "number" not in self._types]
        schema: Json = {"type": kinds if len(kinds) > 1 else kinds[0]}
        if objects := self._types["object"]:
            schema["properties"] = {name: shape.schema() for name, shape in self._properties.items()}
            schema["required"] = [name for name, shape in self._properties.items() if shape._types.total() == objects]
        if self._items:
            schema["items"] = self._items.schema()
        return schema


class ToolDrafts:
    """The tools that some calls imply."""

    def __init__(self) -> None:
        self._arguments: dict[str, _Shape] = {}

    def add(self, calls: Iterable[Call]) -> None:
        for call in calls:
            self._arguments.setdefault(call.name, _Shape()).add(call.arguments)

    def to_json(self) -> list[Json]:
        """An OpenAI tool list, with the descriptions left empty."""
        return [Tool(name, "", shape.schema()).to_json() for name, shape in self._arguments.items()]
