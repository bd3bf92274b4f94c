"""A tool's arguments, as planning sees them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tooltune.datagen.synthesis.text import as_text, spoken
from tooltune.schema import closed, types_of, violation
from tooltune.trace import Json, Tool

# How descriptions explain a coded value: "s is small", "1 = high", "'c' for Celsius", "xl (extra large)".
_EXPLAINED = (
    r"(?<![\w-]){}['\"`]?(?: is | means | for | ?= ?|: | \()(?:the |an? )?([A-Za-z]+(?: [A-Za-z]+)?)(?=[.,;)\n]|$)"
)
_NAMES_A_THING = re.compile(r"\b(id|ids|number|no|code|key|ref|reference|uuid|sku)$")


@dataclass(frozen=True)
class Argument:
    """`schema` is in plain form and without null. `meanings` gives the words for choices that are codes."""

    tool: str
    name: str
    is_required: bool = field(compare=False)
    description: str = field(compare=False)
    schema: Json = field(compare=False)
    # The schema's default, or None.
    default: Any = field(compare=False)
    examples: tuple[Any, ...] = field(compare=False)
    choices: tuple[Any, ...] = field(compare=False)
    meanings: dict[str, str] = field(compare=False)

    @property
    def full_name(self) -> str:
        return f"{self.tool}.{self.name}"

    @property
    def label(self) -> str:
        return spoken(self.name)

    @property
    def noun(self) -> str:
        """The thing that an id stands for."""
        return self.label.removesuffix(" id")

    @property
    def is_identifier(self) -> bool:
        return bool(_NAMES_A_THING.search(self.label))

    def accepts(self, value: Any) -> bool:
        return value is not None and violation(holding(self.schema), {"value": value}) is None

    def is_like(self, other: "Argument") -> bool:
        """Whether both stand for the same thing. A bare `id` or `name` may be that of anything."""
        is_vague = self.label in ("id", "name", "type", "value", "text", "title", "query", "key", "code", "number")
        return self == other or (self.name == other.name and not is_vague and self.choices == other.choices)


def holding(schema: Json, count: int | None = None) -> Json:
    """The schema of `{"value": …}`, with one such value or a list of `count`."""
    inner = {key: each for key, each in schema.items() if key != "$defs"}
    value = {"type": "array", "items": inner, "minItems": count // 2, "maxItems": count} if count else inner
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"type": "object", "properties": {"value": value}, "required": ["value"], **definitions}


def arguments_of(tool: Tool) -> list[Argument]:
    return list(_arguments(tool))


def _arguments(tool: Tool) -> Iterator[Argument]:
    plain = closed(tool.schema)
    root = (plain.get("anyOf") or plain.get("oneOf") or [plain])[0]  # Of several forms of call, the first is used.
    definitions = plain.get("$defs", {})
    for name, given in root.get("properties", {}).items():
        if given is False:
            continue
        schema = _without_null(given if isinstance(given, dict) else {}, definitions)
        notes = tool.parameters.get("properties", {}).get(name)
        notes = notes if isinstance(notes, dict) else {}
        description = str(notes.get("description", ""))
        choices = _choices(schema)
        yield Argument(
            tool=tool.name,
            name=name,
            is_required=name in root.get("required", ()),
            description=description,
            schema=schema | ({"$defs": definitions} if definitions else {}),
            default=notes.get("default"),
            examples=tuple(notes["examples"]) if isinstance(notes.get("examples"), list) else (),
            choices=choices,
            meanings=_meanings(choices, f"{description}\n{tool.description}"),
        )


def _without_null(schema: Json, definitions: Json) -> Json:
    if "$ref" in schema:
        found = definitions[schema["$ref"].removeprefix("#/$defs/")]
        schema = found if isinstance(found, dict) else {}
    branches = [each for each in schema.get("anyOf") or schema.get("oneOf") or () if isinstance(each, dict)]
    if others := [each for each in branches if types_of(each) != ["null"]]:
        if all("const" in each for each in others):
            return {"enum": [each["const"] for each in others]}
        return _without_null(others[0], definitions)
    kinds = [kind for kind in types_of(schema) if kind != "null"]
    return schema | {"type": kinds[0]} if kinds else schema


def _choices(schema: Json) -> tuple[Any, ...]:
    if "const" in schema:
        return (schema["const"],)
    if "enum" in schema:
        return tuple(each for each in schema["enum"] if each not in (None, ""))
    if schema.get("type") == "boolean":
        return (True, False)
    items = schema.get("items")
    if isinstance(items, dict) and "enum" in items and schema.get("minItems", 0) <= 1:
        return tuple([each] for each in items["enum"])
    return ()


def _meanings(choices: tuple[Any, ...], description: str) -> dict[str, str]:
    found = {}
    for choice in map(as_text, choices):
        is_code = len(choice) <= 2 or any(map(str.isdigit, choice))
        if is_code and (match := re.search(_EXPLAINED.format(re.escape(choice)), description)):
            found[choice] = match[1]
    return found
