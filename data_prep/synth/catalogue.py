"""Reads catalogue.txt, and makes tools and requests from it in varied wording."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

from tooltune.data_prep.synth.values import Drawn, draw, schema_of
from tooltune.trace import Call, Json, Tool

_ASK = ["What is {}?", "Find {}.", "Get {}.", "Can you tell me {}?", "I need {}.", "Give me {}.", "Work out {}.",
        "What's {}?", "I'd like to know {}.", "Please get me {}.", "Determine {}", "Could you find {}?"]  # fmt: skip
_ORDER = ["{}.", "{}.", "{}", "Please {}.", "Can you {}?", "I want to {}.", "Help me {}.", "Could you {}, please?"]


@dataclass(frozen=True)
class Parameter:
    names: list[str]
    kind: str
    description: str
    phrases: list[str]
    optional: bool


@dataclass(frozen=True)
class Entry:
    domain: str
    names: list[str]
    description: str
    requests: list[str]
    result: str
    parameters: list[Parameter] = field(default_factory=list)


@cache
def entries() -> list[Entry]:
    """The invented tools of catalogue.txt."""
    found: list[Entry] = []
    for line in Path(__file__).with_name("catalogue.txt").read_text(encoding="utf-8").splitlines():
        cells = [cell.strip() for cell in line.split(" | ")]
        if line.startswith(" "):
            names = cells[0].lstrip("?").split(";")
            found[-1].parameters.append(Parameter(names, cells[1], cells[2], cells[3].split(";"), cells[0][0] == "?"))
        elif line and not line.startswith("#"):
            found.append(Entry(cells[0], cells[1].split(";"), cells[2], cells[3].split(";"), "".join(cells[4:])))
    return found


def camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


def sentence(request: str, rng: Random) -> str:
    """The request as a user might put it."""
    text = rng.choice(_ASK if request.startswith(("the ", "a ", "my ")) else _ORDER).format(request)
    return text[0].upper() + text[1:]


class Variant:
    """One spelling of a catalogue entry, so that a model must read the schema and cannot recall it."""

    def __init__(self, entry: Entry, rng: Random) -> None:
        self.entry = entry
        self._rng = rng
        name = rng.choice(entry.names)
        style = rng.randrange(6)
        name = rng.choice(
            [name, name, f"{entry.domain}.{name}", f"{entry.domain}.{name}", f"{entry.domain}_{name}", camel(name)]
        )
        self.parameters = {
            each.names[style % len(each.names)]: each
            for each in entry.parameters
            if not each.optional or rng.random() < 0.75
        }
        listed = list(self.parameters)
        if rng.random() < 0.35:
            rng.shuffle(listed)
        required = [key for key in listed if not self.parameters[key].optional]
        schema: Json = {"type": "object", "properties": {key: self._schema(self.parameters[key]) for key in listed}}
        self.tool = Tool(name, entry.description + ".", schema | ({"required": required} if required else {}))

    def _schema(self, parameter: Parameter) -> Json:
        schema = schema_of(parameter.kind) | {"description": parameter.description + "."}
        if schema["type"] in ("array", "object"):
            return schema
        sample = draw(parameter.kind, self._rng)[0]
        chance = self._rng.random()
        if parameter.optional and chance < 0.3:
            schema["default"] = sample
        elif parameter.optional and chance < 0.6:
            schema["description"] += f" Default is {str(sample).lower() if isinstance(sample, bool) else sample}."
        elif chance < 0.15 and schema["type"] == "string" and "enum" not in schema:
            schema["description"] = f"{parameter.description}, e.g. {sample}."
        return schema

    def values(self) -> dict[str, Drawn]:
        wanted = {key: each for key, each in self.parameters.items() if not each.optional or self._rng.random() < 0.55}
        return {key: draw(each.kind, self._rng) for key, each in wanted.items()}

    def call(self, values: dict[str, Drawn]) -> Call:
        return Call(
            self.tool.name, {key: values[key][0] for key in self.tool.parameters["properties"] if key in values}
        )

    def phrase(self, key: str, value: Any, said: Any) -> str:
        phrases = self.parameters[key].phrases
        if isinstance(value, bool):
            return phrases[0 if value else 1]
        phrase = self._rng.choice(phrases)
        return phrase.format(**said) if isinstance(said, dict) else phrase.format(said)

    def details(self, values: dict[str, Drawn]) -> str:
        phrases = [self.phrase(key, *drawn) for key, drawn in values.items()]
        # A bare value or one after "and" makes sense only in its place.
        later = [phrase for each in self.entry.parameters[1:] for phrase in each.phrases]
        if self._rng.random() < 0.4 and not any(phrase.startswith(("{", "and ")) for phrase in later):
            phrases[1:] = self._rng.sample(phrases[1:], len(phrases[1:]))
        return " ".join(phrases)

    def request(self, values: dict[str, Drawn]) -> str:
        return f"{self._rng.choice(self.entry.requests)} {self.details(values)}".strip()
