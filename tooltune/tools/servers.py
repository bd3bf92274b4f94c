"""MCP servers, over standard input and output or HTTP, through the official SDK."""

import json
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, asynccontextmanager
from copy import copy
from dataclasses import replace
from http import HTTPStatus
from typing import IO, Any, TextIO, TypeVar, cast

import anyio
import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from tooltune.errors import UsageError, first_line
from tooltune.messages import request_tools
from tooltune.tools.executor import START_SECONDS, Result, ToolsBroke, error_result, output_schemas_in
from tooltune.tools.mcp_config import HttpAddress, ServerCommand, ServerEntry
from tooltune.tools.startup import HOST, RESET_FLAG, code_revision
from tooltune.trace import Call, Json
from tooltune.utils.files import digest, dumps

T = TypeVar("T")

# The SDK logs a traceback for each fault, and we report the same fault in a line.
logging.getLogger("mcp").addHandler(logging.NullHandler())


def own_process(name: str, command: list[str]) -> ServerEntry:
    """For a file that the user named, which gets the whole environment as any script would."""
    return ServerEntry(name, ServerCommand(command, dict(os.environ)))


class _Denied(ToolsBroke):
    """The server does not accept the key, or wants one."""


class McpServer:
    """Starts the server once, to list its tools."""

    has_check = False

    def __init__(self, entry: ServerEntry) -> None:
        name = self.name = entry.name
        self._address = entry.address
        try:
            with self.connect(START_SECONDS) as connection:
                listed = [tool for tool in connection.list_tools() if tool.name not in entry.disabled_tools]
        except ToolsBroke as broke:
            mend = "Give it a valid key in the headers of an mcpServers file" if isinstance(broke, _Denied) else None
            raise UsageError(f"{broke}. {mend or 'Check its command or address'}.") from broke
        entries = [tool.model_dump(mode="json", by_alias=True, exclude_none=True) for tool in listed]
        self.tools = request_tools(entries)
        self.output_schemas = output_schemas_in(entries)
        self.read_only = frozenset(tool.name for tool in listed if tool.annotations and tool.annotations.read_only_hint)
        self.fingerprint = digest([name, [tool.as_written() for tool in self.tools], sorted(self.read_only)])
        self.revision = _revision(entry.address)

    def resetting(self) -> "McpServer":
        other = copy(self)
        if isinstance(self._address, ServerCommand) and HOST in self._address.words:
            other._address = replace(self._address, words=[*self._address.words, RESET_FLAG])
        return other

    def connect(self, timeout: float | None) -> "_Connection":
        return _Connection(self.name, self._address, timeout)


def _revision(address: ServerCommand | HttpAddress) -> str | None:
    if isinstance(address, HttpAddress) or not (code := code_revision(address.words, address.cwd)):
        return None
    return digest([code, {key: value for key, value in address.env.items() if os.environ.get(key) != value}])


@asynccontextmanager
async def _client(
    address: ServerCommand | HttpAddress, errors: IO[str], denials: list[HTTPStatus]
) -> AsyncIterator[Client]:
    """The SDK hides the HTTP status of a failure, so each 401 and 403 is added to `denials`."""

    async def note_denial(response: httpx2.Response) -> None:
        if response.request.method == "POST" and response.status_code in (401, 403):
            denials.append(HTTPStatus(response.status_code))

    if isinstance(address, HttpAddress):
        timeout = httpx2.Timeout(30, read=None)
        async with (
            httpx2.AsyncClient(
                headers=address.headers, timeout=timeout, event_hooks={"response": [note_denial]}
            ) as http,
            Client(streamable_http_client(address.url, http_client=http), validate_tool_results=False) as client,
        ):
            yield client
    else:
        program, *args = address.words
        process = StdioServerParameters(command=program, args=args, env=address.env, cwd=address.cwd)
        async with Client(stdio_client(process, cast(TextIO, errors)), validate_tool_results=False) as client:
            yield client


class _Connection(ExitStack):
    """The SDK is asynchronous, so the client lives in a thread with an event loop. Closing it ends the server."""

    def __init__(self, name: str, address: ServerCommand | HttpAddress, timeout: float | None) -> None:
        super().__init__()
        self._name = name
        self._timeout = timeout
        self._denials: list[HTTPStatus] = []
        # Servers log at every start. What they say is shown only if they fail.
        self._errors = self.enter_context(tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace"))  # noqa: SIM115
        self._portal = self.enter_context(start_blocking_portal())
        self.callback(self._portal.call, self._portal.stop, True)
        connected: Future[Client] = Future()
        self._held = self._portal.start_task_soon(self._hold, address, connected)
        try:
            self._client = self._outcome(connected, "while it started", timeout and max(timeout, START_SECONDS))
        except BaseException:
            self.close()
            raise

    async def _hold(self, address: ServerCommand | HttpAddress, connected: "Future[Client]") -> None:
        async with _client(address, self._errors, self._denials) as client:
            connected.set_result(client)
            await anyio.sleep_forever()

    def list_tools(self) -> list[types.Tool]:
        async def all_pages() -> list[types.Tool]:
            page = await self._client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await self._client.list_tools(cursor=page.next_cursor)
                tools += page.tools
            return tools

        return self._run(all_pages, "while it listed its tools")

    def call(self, call: Call) -> Result:
        async def answer() -> Result:
            try:
                return _as_result(await self._client.call_tool(call.name, call.arguments))
            except MCPError as error:
                if error.code == types.CONNECTION_CLOSED or self._denials:
                    raise
                return error_result(error.message)

        return self._run(answer, f"in {call.name}")

    def check(self, task: Json) -> None:
        """MCP has no way to ask."""

    def _run(self, work: Callable[[], Awaitable[T]], when: str) -> T:
        return self._outcome(self._portal.start_task_soon(work), when, self._timeout)

    def _outcome(self, awaited: "Future[T]", when: str, timeout: float | None) -> T:
        either: list[Future[Any]] = [awaited, self._held]
        done, _ = wait(either, timeout, FIRST_COMPLETED)
        if not done:
            raise ToolsBroke(f"The MCP server {self._name} hung for {timeout:g} seconds {when}")
        try:
            return (awaited if awaited.done() else self._held).result()  # type: ignore[return-value]
        except Exception as error:
            if self._denials:
                status = self._denials[-1]
                raise _Denied(f"The MCP server {self._name} answered {status.value} {status.phrase} {when}") from error
            raise ToolsBroke(f"The MCP server {self._name} failed {when} ({self._cause(error)})") from error

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        self._errors.seek(0)
        last_words = self._errors.read().strip().splitlines()[-1:]
        return "; ".join([first_line(error), *(f"its last output: {line[:200]}" for line in last_words)])


def _as_result(result: types.CallToolResult) -> Result:
    parts = [_text_of(part) for part in result.content]
    structured = result.structured_content
    if structured is not None and not _repeats(parts, structured):
        parts.append(dumps(structured))
    return Result("\n".join(parts), bool(result.is_error))


def _repeats(parts: list[str], structured: Any) -> bool:
    """Whether the text already gives the structured result, as most servers' does."""
    values = [structured]
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        values.append(
            structured["result"]
        )  # The SDK wraps what is no object so, and gives a list a part for each item.
    items = values[-1]
    if isinstance(items, list) and parts and len(items) == len(parts) and all(map(_spells, parts, items)):
        return True
    return any(_spells(part, value) for part in parts for value in values)


def _spells(text: str, value: object) -> bool:
    try:
        return text == value or json.loads(text) == value
    except ValueError:
        return False


def _text_of(part: types.ContentBlock) -> str:
    """The model reads only text, so a picture or a sound is named."""
    if isinstance(part, types.TextContent):
        return part.text
    if isinstance(part, types.EmbeddedResource) and isinstance(part.resource, types.TextResourceContents):
        return part.resource.text
    if isinstance(part, types.ResourceLink):
        return str(part.uri)
    return f"[{part.type}]"
