"""Few-shot examples: whole conversations that stand before a request."""

from collections.abc import Sequence
from dataclasses import replace

from tooltune.errors import UsageError
from tooltune.inference.request import Request
from tooltune.trace import Trace, Turn
from tooltune.utils.similarity import OverlapIndex

NO_RESULT = "(The result was not recorded.)"


class Shots:
    """Chooses `count` of the traces: the first ones, or those whose queries are most like the request's."""

    def __init__(self, traces: Sequence[Trace], count: int, by_similarity: bool) -> None:
        if count > len(traces):
            raise UsageError(f"{count} examples were asked for, but there are only {len(traces)}. Ask for fewer.")
        self._traces = traces
        self._count = count
        self._index = OverlapIndex([trace.query for trace in traces] if by_similarity else [], 1)

    def add(self, request: Request) -> Request:
        """The request with the examples after its system turn, and with the tools that they call."""
        queries = [turn.content for turn in request.turns if turn.role == "user"]
        pool = 2 * self._count + 8  # Some may be passed over.
        similar = [index for index, _ in self._index.nearest(queries[-1] if queries else "", pool)]
        first = range(min(len(self._traces), pool))
        candidates = [self._traces[index] for index in dict.fromkeys([*similar, *first])]
        # An example that is the request itself would give the answer away.
        chosen = [trace for trace in candidates if trace.query not in queries][: self._count]

        in_order = chosen[::-1] if similar else chosen  # The most similar stands nearest to the request.
        examples = [turn for trace in in_order for turn in trace.turns if turn.role != "system"]
        start = 1 if request.turns and request.turns[0].role == "system" else 0
        turns = (*request.turns[:start], *examples, *request.turns[start:])

        called = {call.name for turn in examples for call in turn.calls}
        not_offered = called - {tool.name for tool in request.tools}
        shown = {tool.name: tool for trace in chosen for tool in trace.tools if tool.name in not_offered}
        return replace(request, turns=turns, shown=tuple(shown.values()))


def with_every_result(turns: Sequence[Turn]) -> tuple[Turn, ...]:
    """Many traces end on a call, but chat APIs refuse a call with no result after it. This adds a note as one."""
    filled: list[Turn] = []
    unanswered = 0
    for turn in turns:
        if turn.role == "tool":
            unanswered = max(0, unanswered - 1)
        else:
            filled += [Turn("tool", NO_RESULT)] * unanswered
            unanswered = len(turn.calls)
        filled.append(turn)
    return (*filled, *[Turn("tool", NO_RESULT)] * unanswered)
