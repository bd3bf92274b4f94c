"""The texts that stand for tools, turns and traces in the keys of stored answers, episodes and evaluations.

Users have files under these keys, so each text is a stored format. They look like a `repr`, but are spelled out so that
a new field on a class changes no key.
"""

from collections.abc import Iterable, Sequence

from tooltune.trace import Tool, Trace, Turn


def trace_text(trace: Trace) -> str:
    return f"Trace(id={trace.id!r}, tools={tools_text(trace.tools)}, turns={turns_text(trace.turns)})"


def tools_text(tools: Sequence[Tool]) -> str:
    return _tuple_text(
        f"Tool(name={tool.name!r}, description={tool.description!r}, parameters={tool.parameters!r})" for tool in tools
    )


def turns_text(turns: Sequence[Turn]) -> str:
    return _tuple_text(map(_turn_text, turns))


def _turn_text(turn: Turn) -> str:
    calls = _tuple_text(f"Call(name={call.name!r}, arguments={call.arguments!r})" for call in turn.calls)
    return (
        f"Turn(role={turn.role!r}, content={turn.content!r}, calls={calls}, "
        f"thought={turn.thought!r}, weight={turn.weight!r})"
    )


def _tuple_text(members: Iterable[str]) -> str:
    texts = list(members)
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"
