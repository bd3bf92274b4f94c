"""A Python file's tools, each connection in a process of its own."""

import multiprocessing
import sys
from contextlib import suppress
from copy import copy
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from tooltune.errors import UsageError, did_you_mean, require_extra
from tooltune.messages import request_tools
from tooltune.tools import contents
from tooltune.tools.executor import START_SECONDS, Result, ToolsBroke
from tooltune.tools.startup import HOST, RESET_FLAG, code_revision
from tooltune.trace import Call, Json
from tooltune.utils.files import file_digest

# What a process gets to end by itself, and flush what it has written.
_EXIT_SECONDS = 2


def host_command(file: str) -> list[str]:
    place = file if file == "calculator" else str(Path(file).expanduser().resolve())
    return [sys.executable, "-m", HOST, place]


class PythonFile:
    """The file's `READ_ONLY` names the tools that change nothing."""

    def __init__(self, file: str, module: ModuleType) -> None:
        require_extra("agent", "langchain_core")
        from langchain_core.utils.function_calling import convert_to_openai_tool

        from tooltune.tools.functions import as_tool

        found = [convert_to_openai_tool(as_tool(tool)) for tool in contents.public_tools(module)]
        if not found:
            raise UsageError(f"{file} defines no public function or LangChain tool. Add one.")
        self.name = file
        self.tools = request_tools(found)
        self.read_only = _marked_read_only(file, module, [tool.name for tool in self.tools])
        self.output_schemas: dict[str, Json] = {}
        self.has_check = hasattr(module, contents.CHECK)
        self.fingerprint = file_digest(Path(str(module.__file__)))
        self.revision = code_revision([str(module.__file__)])
        self._command = host_command(file)

    def resetting(self) -> "PythonFile":
        other = copy(self)
        other._command = [*self._command, RESET_FLAG]
        return other

    def connect(self, timeout: float | None) -> "_Process":
        return _Process(self.name, self._command, timeout)


def _marked_read_only(file: str, module: ModuleType, names: list[str]) -> frozenset[str]:
    marked = getattr(module, "READ_ONLY", ())
    if not isinstance(marked, list | tuple | set | frozenset):  # The file uses the name for something else.
        return frozenset()
    given = frozenset(getattr(each, "__name__", None) or getattr(each, "name", str(each)) for each in marked)
    for name in sorted(given - set(names)):
        raise UsageError(f"READ_ONLY in {file} names {name}, which is no tool there.{did_you_mean(name, names)}")
    return given


class _Process:
    def __init__(self, name: str, command: list[str], timeout: float | None) -> None:
        self._name = name
        self._timeout = timeout
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = psutil.Popen([*command, str(theirs.fileno())], pass_fds=[theirs.fileno()])
        self._is_busy = True
        try:
            self._answer("while it started", timeout and max(timeout, START_SECONDS))
        except BaseException:
            self.close()
            raise

    def call(self, call: Call) -> Result:
        return self._ask(call, f"in {call.name}")

    def check(self, task: Json) -> bool | None:
        verdict = self._ask(task, f"in {contents.CHECK}")
        if isinstance(verdict, str):
            raise ToolsBroke(f"{contents.CHECK} in {self._name} raised {verdict}")
        return verdict

    def _ask(self, request: Call | Json, when: str) -> Any:
        self._is_busy = True
        with suppress(OSError):  # That it has ended shows in the answer.
            self._pipe.send(request)
        return self._answer(when, self._timeout)

    def _answer(self, when: str, timeout: float | None) -> Any:
        try:
            if not self._pipe.poll(timeout):
                raise ToolsBroke(f"{self._name} hung for {timeout:g} seconds {when}")
            answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise ToolsBroke(f"{self._name} exited {when}") from error
        self._is_busy = False
        return answer

    def close(self) -> None:
        """Also ends what the tools have started."""
        family = [self._process]
        with suppress(psutil.NoSuchProcess):
            family += self._process.children(recursive=True)
        self._pipe.close()
        if not self._is_busy:
            with suppress(psutil.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
