"""Answers the planned calls. This is the one place where `generate` runs a tool, and it runs only those it may."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Any

from tooltune.data_prep.tool_lists import Offered
from tooltune.datagen.synthesis import prompts
from tooltune.datagen.synthesis.arguments import Argument, arguments_of
from tooltune.datagen.synthesis.journal import TeacherJournal
from tooltune.datagen.synthesis.teacher import Asking, ask_for_value
from tooltune.datagen.synthesis.text import as_text, fields, identifiers, leaves, swapped
from tooltune.redaction import VAULT
from tooltune.tools.executor import Session, ToolsBroke
from tooltune.tools.results import is_error
from tooltune.trace import Call
from tooltune.utils.files import digest, dumps


@dataclass(frozen=True)
class Action:
    """A call with its result."""

    call: Call
    result: str
    failed: bool = False
    simulated: bool = False


class Toolbox:
    """`examples` are results to imitate, such as those of the seeds."""

    def __init__(self, offered: Offered, run_all: bool, journal: TeacherJournal) -> None:
        executor = offered.executor
        self.tools = {tool.name: tool for tool in offered.tools}
        self.arguments: dict[str, list[Argument]] = {tool.name: arguments_of(tool) for tool in offered.tools}
        self.read_only = executor.read_only if executor else frozenset()
        self.runnable = frozenset(self.tools) if executor and run_all else self.read_only
        self.examples: dict[str, list[Action]] = defaultdict(list)
        self.breakdowns: list[str] = []
        self._output_schemas = offered.output_schemas
        self._session = Session(executor) if executor else None
        self._fingerprint = executor.fingerprint if executor else None
        self._journal = journal

    def close(self) -> None:
        if self._session:
            self._session.close()

    def answer(self, call: Call, rng: Random) -> Asking[Action | None]:
        """None if there is no result to be had."""
        occasion = rng.getrandbits(31)
        if call.name in self.runnable:
            # While nothing changes the state, a call has one result, and need not be made twice.
            return self.run(call, occasion if self.runnable != self.read_only else 0)
        if examples := self.examples[call.name]:
            return Action(call, _imitated(rng.choice(examples), call, rng), simulated=True)
        question = prompts.for_result(self.tools[call.name], call, self._output_schemas.get(call.name), occasion)
        value = yield from ask_for_value(question)
        if not value or is_error(dumps(value)):
            return None
        if list(value) == ["result"]:  # How MCP wraps a result that is no object.
            value = value["result"]
        return Action(call, as_text(value), simulated=True)

    def run(self, call: Call, occasion: int = 0) -> Action | None:
        """None if the tools hung or died."""
        assert self._session and call.name in self.runnable
        key = digest([self._fingerprint, call.to_json(), occasion])[:24]
        if key not in self._journal:
            try:
                result = self._session.call(call)
                self._journal.add(key, {"result": result.text, "failed": result.failed})
            except ToolsBroke as broke:
                self._journal.add(key, {"broke": str(broke)})
        saved = self._journal[key]
        if "broke" in saved:
            self.breakdowns.append(saved["broke"])
            return None
        if call.name in self.read_only and VAULT.has_forgotten(saved["result"]):
            with suppress(ToolsBroke):  # The journal has only the stand-in, and a later call may need the secret.
                self._session.call(call)
        text = VAULT.hide(saved["result"], self.tools.values())  # An older journal has the secret itself.
        return Action(call, text, is_error(text, saved["failed"]))


def redrawn(value: Any, rng: Random) -> Any:
    """An id of the same form, with other digits."""

    def digits(match: re.Match[str]) -> str:
        least = 0 if match[0].startswith("0") else 10 ** (len(match[0]) - 1)
        return str(rng.randrange(least, 10 ** len(match[0]))).zfill(len(match[0]))

    if type(value) not in (str, int):
        return value
    return type(value)(re.sub(r"[0-9]+", digits, str(value)))


def _imitated(example: Action, call: Call, rng: Random) -> str:
    """The example's result, with this call's arguments where it repeats its own, and with new ids."""
    swaps = {
        as_text(value): redrawn(value, rng)
        for key, value in fields(example.result)
        if re.search(r"(^|_)id$|Id$|ID$", key) and identifiers(as_text(value))
    }
    for name, value in example.call.arguments.items():
        if name in call.arguments and not isinstance(value, bool | dict | list):
            swaps[as_text(value)] = call.arguments[name]
    try:
        parsed = json.loads(example.result)
    except ValueError:
        return _swapped_inside(example.result, swaps)
    return dumps(_swapped_inside(parsed, swaps)) if any(leaves(parsed)) else example.result


def _swapped_inside(value: Any, swaps: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _swapped_inside(inner, swaps) for key, inner in value.items()}
    if isinstance(value, list):
        return [_swapped_inside(inner, swaps) for inner in value]
    if as_text(value) in swaps:
        return swaps[as_text(value)]
    return swapped(value, swaps) if isinstance(value, str) else value
