"""The values that a scenario's user knows. Each is told as JSON, or as an instruction to make one up."""

from random import Random
from typing import Any

from tooltune.datagen.checks import choices_for
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.synthesis.study import values_by_name
from tooltune.tools.results import parsed
from tooltune.trace import Json, Tool
from tooltune.utils.files import dumps

_DRAWS = 8


class Values:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._real = values_by_name(setting.records)

    def for_tool(self, tool: Tool, rng: Random) -> dict[str, str]:
        """For the arguments that a seed's user said, or else for the required ones."""
        said = self._setting.seeds.said.get(tool.name)
        names = list(rng.choice(said)) if said else tool.parameters.get("required", ())
        return {name: self.told(tool, name, rng) for name in names}

    def other_than(self, tool: Tool, first: dict[str, str], rng: Random) -> dict[str, str]:
        """For the same arguments, and different ones where a few draws find any."""
        draws = [{name: self.told(tool, name, rng) for name in first} for _ in range(_DRAWS)]
        return next((each for each in draws if each != first), draws[0])

    def told(self, tool: Tool, name: str, rng: Random) -> str:
        if (value := self.known(tool, name, rng)) is not None:
            return self.in_own_words(value) if choices_for(tool, name) else dumps(value)
        seen = [call.arguments[name] for call, _ in self._setting.seeds.calls() if name in call.arguments]
        return f"make up a new one, of the kind of {dumps(rng.choice(seen))}" if seen else "make one up"

    def known(self, tool: Tool, name: str, rng: Random) -> Any:
        """The value itself, or None if there is none to draw."""
        known = choices_for(tool, name) or self._real.get(name) or self._setting.texts.get(name)
        return rng.choice(known) if known else None

    def in_own_words(self, choice: Any) -> str:
        """A small teacher turns a plain word into one that means something else."""
        is_plain = self._setting.assistant.uses_menu and str(choice).isalpha()
        return dumps(choice) if is_plain else f"what {dumps(choice)} means, in everyday words"


def spelt_out(values: dict[str, str]) -> Json | None:
    """The values themselves, unless the user is to invent one, or to put one in other words."""
    known = {name: parsed(told) for name, told in values.items()}
    return known if all(known[name] != told for name, told in values.items()) else None
