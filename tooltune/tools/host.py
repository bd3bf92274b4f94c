"""The process in which a user's Python file runs, so that it has a fresh state and can be stopped.

`python -m tooltune.tools.host FILE DESCRIPTOR` answers requests on that socket. With no descriptor, it runs the file's
MCP server on standard input and output. With `--reset`, it first runs the file's `_reset()`.
"""

import asyncio
import inspect
import json
import os
import signal
import sys
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from pydantic import validate_call

from tooltune.tools import contents
from tooltune.tools.executor import Result, describe_tool_error, error_result
from tooltune.tools.startup import RESET, RESET_FLAG
from tooltune.trace import Call, Json


def _run(tool: Any, arguments: Json) -> object:
    if inspect.isfunction(tool):
        value = validate_call(config={"arbitrary_types_allowed": True})(tool)(**arguments)
        return asyncio.run(value) if inspect.iscoroutine(value) else value
    if getattr(tool, "coroutine", None):
        return asyncio.run(tool.ainvoke(arguments))
    return tool.invoke(arguments)


def _as_text(value: object) -> str:
    """As LangChain writes a result, so that a function gives the same text in a program as here."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(value)


def _result(tool: Any, call: Call) -> Result:
    try:
        return Result(_as_text(_run(tool, call.arguments)))
    except Exception as error:
        return error_result(describe_tool_error(error))


def _check(module: ModuleType, task: Json) -> bool | str | None:
    """A text says how the check itself failed."""
    try:
        verdict = getattr(module, contents.CHECK)(task)
    except AssertionError:
        return False
    except Exception as error:
        return describe_tool_error(error)
    return None if verdict is None else bool(verdict)


def _opened(file: str, resets: bool) -> ModuleType:
    module = contents.open_file(file)
    if resets and hasattr(module, RESET):
        with redirect_stdout(sys.stderr):  # Standard output may carry the MCP protocol.
            _run(getattr(module, RESET), {})
    return module


def _serve(file: str, resets: bool, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    os.dup2(2, 1)  # What tools print is no part of the command's results.
    module = _opened(file, resets)
    tools = {getattr(tool, "name", None) or tool.__name__: tool for tool in contents.public_tools(module)}
    parent.send(None)
    while True:
        try:
            request = parent.recv()
        except EOFError:
            return
        parent.send(_result(tools[request.name], request) if isinstance(request, Call) else _check(module, request))


if __name__ == "__main__":
    _file, *_descriptor = (word for word in sys.argv[1:] if word != RESET_FLAG)
    if _descriptor:
        _serve(_file, RESET_FLAG in sys.argv, Connection(int(_descriptor[0])))
    else:
        contents.mcp_server(_opened(_file, RESET_FLAG in sys.argv)).run()
