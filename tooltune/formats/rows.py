"""Traces as the prompt and completion rows that stock TRL trains on. No model is needed."""

from collections.abc import Callable
from dataclasses import replace

from tooltune.files import dumps
from tooltune.formats import make_format
from tooltune.formats.native import spoken
from tooltune.formats.own import OwnFormat
from tooltune.trace import Json, Trace, to_messages


def row_writer(name: str, trigger: str = "Action:") -> Callable[[Trace], list[Json]]:
    """A function that gives one row for each step of a trace."""
    if name == "native":
        return _native_rows
    fmt = make_format(name, trigger)
    assert isinstance(fmt, OwnFormat)
    return fmt.rows


def _native_rows(trace: Trace) -> list[Json]:
    """Calls stay structured, for the model's own template to write."""
    messages = to_messages([replace(spoken(turn), weight=1) for turn in trace.turns])
    # TRL also takes the tools as JSON text, which its data loader then leaves alone.
    tools = dumps([tool.as_written() for tool in trace.tools])
    return [
        {"id": f"{trace.id}#{turn}", "tools": tools, "prompt": messages[:turn], "completion": [messages[turn]]}
        for turn in trace.targets
    ]
