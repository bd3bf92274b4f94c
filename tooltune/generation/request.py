"""What is asked of a generator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tooltune.errors import UsageError
from tooltune.formats.grammar import Constraint
from tooltune.similarity import OverlapIndex
from tooltune.trace import Reply, Tool, Trace, Turn


@dataclass(frozen=True)
class Request:
    """`tools` may be called. `shown` are listed before them, only for the sake of few-shot examples."""

    tools: tuple[Tool, ...]
    turns: tuple[Turn, ...]
    constraint: Constraint | None = None
    shown: tuple[Tool, ...] = ()


class Generator(Protocol):
    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        """Each request's index and reply, as they finish."""


class Shots:
    """Puts example conversations before a request: the first ones, or those whose queries are most like its own."""

    def __init__(self, traces: Sequence[Trace], count: int, by_similarity: bool) -> None:
        if count > len(traces):
            raise UsageError(f"{count} examples were asked for, but there are only {len(traces)}. Ask for fewer.")
        self._traces, self._count = traces, count
        self._index = OverlapIndex([trace.query for trace in traces] if by_similarity else [], 1)

    def add(self, request: Request) -> Request:
        query = next((turn.content for turn in reversed(request.turns) if turn.role == "user"), "")
        asked = {turn.content for turn in request.turns if turn.role == "user"}
        ranked = [index for index, _ in self._index.nearest(query, 2 * self._count + 8)]
        order = dict.fromkeys(ranked + list(range(min(len(self._traces), 2 * self._count + 8))))
        # An example that is the request itself would give the answer away.
        chosen = [self._traces[index] for index in order if self._traces[index].query not in asked][: self._count]
        turns = [
            turn for trace in (chosen[::-1] if ranked else chosen) for turn in trace.turns if turn.role != "system"
        ]
        called = {call.name for turn in turns for call in turn.calls} - {tool.name for tool in request.tools}
        shown = {tool.name: tool for trace in chosen for tool in trace.tools if tool.name in called}
        lead = int(bool(request.turns) and request.turns[0].role == "system")
        return replace(
            request, turns=(*request.turns[:lead], *turns, *request.turns[lead:]), shown=tuple(shown.values())
        )
