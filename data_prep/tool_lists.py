"""Reads `TOOLS`: a Python file, MCP servers, or a file of schemas."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tooltune.data_prep.containers import entries, open_text
from tooltune.errors import UsageError
from tooltune.messages import BadRecord, request_tools
from tooltune.redaction import VAULT, redacted_record
from tooltune.tools import contents
from tooltune.tools.executor import Executor, Provider, output_schemas_in, read_only_in
from tooltune.tools.mcp_config import ServerEntry, read_entry, servers_in
from tooltune.tools.python_file import PythonFile, host_command
from tooltune.trace import Json, Tool

_RUNNABLE = "a .py file, a JSON file with mcpServers, or an MCP server's URL"
_WANTED = f"Give {_RUNNABLE}; or a JSON file with an OpenAI tool list or an MCP tools/list reply."


@dataclass(frozen=True)
class Offered:
    """`executor` is None for a file of schemas. `output_schemas` are by tool, for those that declare one."""

    tools: tuple[Tool, ...]
    output_schemas: dict[str, Json]
    executor: Executor | None
    read_only: frozenset[str]


def open_tools(name: str | Path, timeout: float | None = None) -> Offered:
    """A server is started to list its tools, and none is called. Secrets in the schemas become stand-ins."""
    offered = unredacted_tools(name, timeout)
    outputs, _ = redacted_record(offered.output_schemas, "")
    return replace(offered, tools=VAULT.hide_in_tools(offered.tools), output_schemas=outputs)


def unredacted_tools(name: str | Path, timeout: float | None = None) -> Offered:
    """As `open_tools`, for a caller that redacts the schemas itself."""
    with _faults_named(name):
        if providers := _providers(str(name)):
            executor = Executor(providers, timeout)
            outputs = {tool: schema for each in providers for tool, schema in each.output_schemas.items()}
            tools = tuple(tool for each in providers for tool in each.tools)
            offered = Offered(tools, outputs, executor, executor.read_only)
        else:
            listed = _schemas_in(Path(name).expanduser())
            offered = Offered(request_tools(listed), output_schemas_in(listed), None, read_only_in(listed))
    if not offered.tools:
        raise UsageError(f"{name} lists no tool. {_WANTED}")
    return offered


def executor_for(names: Sequence[str | Path], timeout: float | None) -> Executor:
    """Runs the tools of all these. `timeout` is for one call, in seconds."""
    providers = []
    for name in names:
        with _faults_named(name):
            found = _providers(str(name))
        if not found:
            open_tools(name)  # A broken file is told what is wrong with it.
            raise UsageError(f"{name} holds only schemas, which cannot be run. Give {_RUNNABLE}.")
        providers += found
    return Executor(providers, timeout)


@contextmanager
def _faults_named(name: str | Path) -> Iterator[None]:
    try:
        yield
    except BadRecord as bad:
        raise UsageError(f"{name} is not a tool list: {bad}. {_WANTED}") from bad


def _providers(name: str) -> list[Provider]:
    """There are none in a file of schemas."""
    if name.startswith(("http://", "https://")):
        without_secrets = re.sub(r"(?<=//)[^/]*@|\?.*", "", name)
        return [_server(read_entry(without_secrets, {"url": name}, Path.cwd()))]
    path = Path(name).expanduser()
    if name != "calculator" and not path.is_file():
        raise UsageError(f"The tool list {name} is not a file. {_WANTED}")
    if name == "calculator" or path.suffix == ".py":
        return [_in_python(name)]
    with open_text(path) as file:
        text = file.read()
    return [_server(entry) for entry in servers_in(path, text)]


def _in_python(file: str) -> Provider:
    with _logging_kept():
        module = contents.open_file(file)
    if contents.mcp_server(module) is None:
        return PythonFile(file, module)
    from tooltune.tools.servers import McpServer, own_process

    return McpServer(own_process(file, host_command(file)))


@contextmanager
def _logging_kept() -> Iterator[None]:
    """Making an MCP server turns on the logging of every library in the process."""
    root = logging.getLogger()
    level = root.level
    handlers = list(root.handlers)
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers = handlers


def _server(entry: ServerEntry) -> Provider:
    from tooltune.tools.servers import McpServer  # The SDK takes a second to import.

    return McpServer(entry)


def _objects_in(path: Path) -> Iterator[Json]:
    for position, value, dropped in entries(path, lambda value: isinstance(value, dict)):
        if dropped:
            raise BadRecord(dropped.reason, f"{position}: {dropped.detail}")
        if not isinstance(value, dict):
            raise BadRecord("invalid_tools", f"{position} is not an object")
        yield value


def _schemas_in(path: Path) -> list[Any]:
    listed: list[Any] = []
    for value in _objects_in(path):
        if value and all(isinstance(entry, dict) and entry.keys() & {"command", "url"} for entry in value.values()):
            raise UsageError(f'{path} names MCP servers, but not under "mcpServers". Add that key.')
        reply = value["result"] if isinstance(value.get("result"), dict) else value
        if reply.get("nextCursor"):
            raise UsageError(f"{path} holds one page of a tools/list reply. Put the tools of all pages in one list.")
        listed += reply["tools"] if isinstance(reply.get("tools"), list) else [value]
    return listed
