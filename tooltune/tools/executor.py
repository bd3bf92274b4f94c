"""Runs calls on the tools that the user named, wherever those live."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from pydantic import ValidationError

from tooltune.errors import UsageError
from tooltune.redaction import MAX_TEXT_CHARS, VAULT
from tooltune.trace import Call, Json, Tool

# Imports and downloads make a start slower than any call, so it gets at least this long.
START_SECONDS = 60.0


@dataclass(frozen=True)
class Result:
    """What the model is shown. A tool's error is a result too, so that the model can try again."""

    text: str
    failed: bool = False


def error_result(problem: str) -> Result:
    return Result(f"Error: {problem}", failed=True)


def output_schemas_in(listed: Iterable[object]) -> dict[str, Json]:
    """From the entries of an MCP tool list."""
    described = [each for each in listed if isinstance(each, dict) and isinstance(each.get("outputSchema"), dict)]
    return {each["name"]: each["outputSchema"] for each in described if "name" in each}


def read_only_in(listed: Iterable[object]) -> frozenset[str]:
    """The tools that the entries of an MCP tool list mark read-only."""
    annotated = [each for each in listed if isinstance(each, dict) and isinstance(each.get("annotations"), dict)]
    return frozenset(str(each.get("name")) for each in annotated if each["annotations"].get("readOnlyHint") is True)


def no_such_tool(name: str, offered: Iterable[str]) -> str:
    return f"there is no tool {name}. The tools are: {', '.join(offered)}"


def describe_tool_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    return f"{type(error).__name__}: {error}"


class ToolsBroke(Exception):
    """A process or a server hung, died or did not start. Its state is lost."""


class ToolsDown(ToolsBroke):
    """The tools did not start, so no call is to blame."""


class Connection(Protocol):
    """A running file or server. Its methods raise `ToolsBroke`."""

    def call(self, call: Call) -> Result: ...

    def check(self, task: Json) -> bool | None:
        """Whether the state is right for this task, or None if the tools do not say."""

    def close(self) -> None: ...


class Provider(Protocol):
    """A Python file or an MCP server. `name` is for messages, and holds no secret."""

    name: str
    tools: tuple[Tool, ...]
    read_only: frozenset[str]
    output_schemas: dict[str, Json]
    has_check: bool
    # Changes with what the tools would answer, as far as that can be seen from here.
    fingerprint: str

    def connect(self, timeout: float | None) -> Connection: ...


class Executor:
    """The tools of some files and servers, with stand-ins for the secrets in their schemas.

    `timeout` is for one call, in seconds.
    """

    def __init__(self, providers: Sequence[Provider], timeout: float | None) -> None:
        self.providers = providers
        self.timeout = timeout
        self.tools = VAULT.hide_in_tools(tool for provider in providers for tool in provider.tools)
        self.read_only = frozenset(name for provider in providers for name in provider.read_only)
        self.has_check = any(provider.has_check for provider in providers)
        self.fingerprint = [provider.fingerprint for provider in providers]
        if repeated := [name for name, count in Counter(tool.name for tool in self.tools).items() if count > 1]:
            raise UsageError(f"Two tools have the same name, {repeated[0]}. Rename one, or leave one of them out.")


class Session:
    """The tools in a fresh state. A file or server is started when it is first needed.

    Secrets stay on the tools' side: a result has stand-ins for them, and a call's stand-ins are turned back.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._provider_of = {tool.name: provider for provider in executor.providers for tool in provider.tools}
        self._connections: dict[Provider, Connection] = {}

    def call(self, call: Call) -> Result:
        """After `ToolsBroke`, the next call starts the tools afresh."""
        provider = self._provider_of.get(call.name)
        if provider is None:
            return error_result(no_such_tool(call.name, self._provider_of))
        try:
            result = self._connection(provider).call(Call(call.name, VAULT.reveal(call.arguments)))
        except ToolsBroke as broke:
            self.close()
            raise type(broke)(VAULT.hide(str(broke))) from None
        if len(result.text) > MAX_TEXT_CHARS:
            return error_result(f"too_long: {len(result.text):,} characters, over the limit of {MAX_TEXT_CHARS:,}")
        return Result(VAULT.hide(result.text, self._executor.tools), result.failed)

    def check(self, task: Json) -> bool | None:
        """The tools' own verdict on the state in which an attempt left them, if they have one."""
        provider = next((provider for provider in self._executor.providers if provider.has_check), None)
        return self._connection(provider).check(VAULT.reveal(task)) if provider else None

    def close(self) -> None:
        while self._connections:
            _, connection = self._connections.popitem()
            connection.close()

    def _connection(self, provider: Provider) -> Connection:
        if provider not in self._connections:
            try:
                self._connections[provider] = provider.connect(self._executor.timeout)
            except ToolsBroke as broke:
                raise ToolsDown(str(broke)) from broke
        return self._connections[provider]
