"""The conversations with which an export is checked: the user's own where the run has them."""

import json
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from jinja2 import TemplateError

from tooltune.data_prep.pipeline import traces_at
from tooltune.data_prep.synth import sets
from tooltune.formats import Format
from tooltune.formats.ollama_view import as_ollama_gives
from tooltune.inference.request import Request, Sampling
from tooltune.trace import Tool, Trace, Turn

STEPS = 16
# A run with more tools than this was not trained for one list, and no list is worth pinning.
MOST_PINNED = 128
# The held-out traces come first, since the adapter has not learned their answers.
_RUN_FILES = ("validation.jsonl", "samples.jsonl")


@dataclass(frozen=True)
class Samples:
    traces: list[Trace]
    own: bool

    @classmethod
    def find(cls, run: Path | None, given: str | Path | None) -> "Samples":
        """From the file that is given, or else from the run folder, or else synthetic."""
        files = [given] if given else [run / name for name in _RUN_FILES if run and (run / name).is_file()]
        traces = [trace for file in files for trace in traces_at(file)]
        return cls(traces, own=True) if traces else cls.synthetic()

    @classmethod
    def synthetic(cls) -> "Samples":
        """Their tools hold only what Ollama passes on. They are never pinned, and would otherwise always differ."""
        traces = sets.traces("traces", STEPS, seed=-1)
        return cls([replace(trace, tools=tuple(map(as_ollama_gives, trace.tools))) for trace in traces], own=False)

    def tools(self) -> list[Tool]:
        """Each different tool once."""
        return list({json.dumps(tool.as_written()): tool for trace in self.traces for tool in trace.tools}.values())

    def steps(self, fmt: Format, count: int = STEPS) -> list[Request]:
        """A choice that covers what runtimes get wrong: results, parallel calls and text outside ASCII."""
        by_kind: dict[tuple[bool, ...], list[Request]] = {}
        for trace in self.traces:
            for turn in trace.targets:
                step = Request(trace.tools, trace.turns[:turn], sampling=Sampling(max_new_tokens=256))
                by_kind.setdefault(_kind(trace.turns[: turn + 1]), []).append(step)
        chosen: list[Request] = []
        for one_of_each in zip_longest(*by_kind.values()):
            chosen += [step for step in one_of_each if step and _renders(fmt, step)]
            if len(chosen) >= count:
                break
        return chosen[:count]


def _kind(turns: tuple[Turn, ...]) -> tuple[bool, ...]:
    return (
        bool(turns[-1].calls),
        any(turn.role == "tool" for turn in turns),
        any(len(turn.calls) > 1 for turn in turns),
        all(turn.content.isascii() for turn in turns),
    )


def _renders(fmt: Format, step: Request) -> bool:
    try:
        fmt.prompt(step.tools, step.turns)
    except TemplateError:
        return False
    return bool(step.turns) and step.turns[-1].role != "assistant"
