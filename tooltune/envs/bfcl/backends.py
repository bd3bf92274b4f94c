"""BFCL's simulated back ends, imported from its wheel. A call is made by name, and nothing is evaluated."""

import ast
import decimal
import importlib
import inspect
import json
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from tooltune.trace import Call, Json

_PACKAGE = "bfcl_eval.eval_checker.multi_turn_eval.func_source_code"
# Each class, with the name of its module and of the file of its tools' schemas.
FILES = {
    "GorillaFileSystem": "gorilla_file_system",
    "MathAPI": "math_api",
    "MessageAPI": "message_api",
    "TwitterAPI": "posting_api",
    "TicketAPI": "ticket_api",
    "TradingBot": "trading_bot",
    "TravelAPI": "travel_booking",
    "VehicleControlAPI": "vehicle_control",
}
# A model could ask MathAPI for a billion digits, which would never end.
_COSTLY_ARGUMENTS = ("precision", "exponent", "decimal_places")
_MOST_DIGITS = 10_000


def import_from(place: str) -> None:
    """Makes the back ends importable from this wheel or folder. It goes last, so that it hides nothing."""
    if place not in sys.path:
        sys.path.append(place)


class Backends:
    """One fresh instance of each of an item's classes."""

    def __init__(self, classes: Sequence[str], initial: Json, long_context: bool) -> None:
        self._instances = []
        self._methods: dict[str, Callable[..., Any]] = {}
        for name in classes:
            instance = getattr(importlib.import_module(f"{_PACKAGE}.{FILES[name]}"), name)()
            if hasattr(instance, "_load_scenario"):
                instance._load_scenario(deepcopy(initial.get(name, {})), long_context=long_context)
            self._instances.append(instance)
            methods = inspect.getmembers(instance, inspect.ismethod)
            self._methods |= {key: method for key, method in methods if not key.startswith("_")}

    def run(self, call: Call) -> str:
        """The result, or the error, in the words of the official code."""
        import mpmath  # Every data command imports this module, and few come here.

        try:
            if call.name not in self._methods:
                raise NameError(f"name {call.name!r} is not defined")
            _refuse_endless(call.arguments)
            # MathAPI sets the precision of the whole process.
            with decimal.localcontext(), mpmath.workdps(mpmath.mp.dps):
                return _as_text(self._methods[call.name](**deepcopy(call.arguments)))
        except Exception as error:
            return f"Error during execution: {error}"

    def read_call(self, source: str) -> Call:
        """A call of the reference, which is Python text and may give arguments by position."""
        node = ast.parse(source, mode="eval").body
        assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        names = inspect.signature(self._methods[node.func.id]).parameters
        by_position = zip(names, node.args, strict=False)
        by_name = [(str(keyword.arg), keyword.value) for keyword in node.keywords]
        return Call(node.func.id, {name: ast.literal_eval(value) for name, value in [*by_position, *by_name]})

    def has_state_of(self, reference: "Backends") -> bool:
        return all(
            getattr(ours, name) == value
            for ours, theirs in zip(self._instances, reference._instances, strict=True)
            for name, value in vars(theirs).items()
            if not name.startswith("_")
        )


def _refuse_endless(arguments: Json) -> None:
    for name in _COSTLY_ARGUMENTS:
        value = arguments.get(name)
        if isinstance(value, int | float) and abs(value) > _MOST_DIGITS:
            raise ValueError(f"{name} is too large")


def _as_text(value: object) -> str:
    try:
        return json.dumps(value) if type(value) is dict else str(value)
    except (TypeError, ValueError):
        return str(value)
