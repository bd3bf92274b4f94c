"""The executor's tools as LangChain tools."""

import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from langchain_core.tools import BaseTool, ToolException

from tooltune.data_prep.tool_lists import executor_for
from tooltune.tools.executor import Result, Session, ToolsBroke, error_result
from tooltune.trace import Call


class _SharedSession:
    """One state for all of an agent's tools and threads. It ends when nothing refers to it, or with the program."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.Lock()
        weakref.finalize(self, session.close)

    def call(self, call: Call) -> Result:
        with self._lock:
            try:
                return self._session.call(call)
            except ToolsBroke as broke:
                return error_result(f"{broke}. The tools start afresh at the next call")


class _ExecutedTool(BaseTool):
    session: _SharedSession

    def _run(self, /, **arguments: Any) -> str:
        result = self.session.call(Call(self.name, arguments))
        if result.failed:
            raise ToolException(result.text)
        return result.text


def executed_tools(sources: Sequence[str | Path], timeout: float | None) -> list[BaseTool]:
    """The tools of these files and servers."""
    executor = executor_for(sources, timeout)
    session = _SharedSession(Session(executor))
    return [
        _ExecutedTool(
            name=tool.name,
            description=tool.description,
            args_schema={"properties": {}} | tool.schema,
            handle_tool_error=True,
            session=session,
        )
        for tool in executor.tools
    ]
