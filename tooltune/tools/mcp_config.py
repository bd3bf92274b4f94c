"""Reads the files in which MCP clients, such as Claude Code, Cursor and VS Code, list their servers."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import json5

from tooltune.errors import UsageError, first_line
from tooltune.trace import Json

# The second is how VS Code writes it.
SERVER_KEYS = ("mcpServers", "servers")
# The reader that takes comments is slow, so a long list of schemas must not reach it.
_LOOKS_LIKE = re.compile(
    r"""["']mcpServers["']\s*:|["']servers["']\s*:\s*\{(?!\s*"(?:type|description|title|anyOf|items)")"""
)
_VARIABLE = re.compile(
    r"\$\{(?:env:)?(?P<name>[^}]+?)(?::-(?P<default>[^}]*))?\}|(?<!\w)\$(?P<bare>[A-Z_][A-Z0-9_]*)\b"
)


@dataclass(frozen=True)
class HttpAddress:
    url: str
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerCommand:
    """A server that is started as a process, and spoken to on its standard input and output."""

    words: list[str]
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None


@dataclass(frozen=True)
class ServerEntry:
    """One server. `name` is for messages, and holds no secret."""

    name: str
    address: ServerCommand | HttpAddress
    disabled_tools: frozenset[str] = frozenset()


def servers_in(file: Path, text: str) -> list[ServerEntry]:
    """The enabled servers that a file with this text lists. There are none if it is another kind of file."""
    if not _LOOKS_LIKE.search(text):
        return []
    try:
        content = json5.loads(text)
    except ValueError as error:
        if "mcpServers" not in text:  # JSON Lines of schemas, one of which has a parameter named `servers`.
            return []
        place = first_line(error).replace("<string>:", "line ")
        raise UsageError(f"{file} is not valid JSON ({place}). Look for a stray comma or bracket there.") from error
    named = next((content[key] for key in SERVER_KEYS if key in content), None) if isinstance(content, dict) else None
    if named is None:
        return []
    if not isinstance(named, dict) or not all(isinstance(entry, dict) for entry in named.values()):
        raise UsageError(f"mcpServers in {file} must map each server's name to an object with its command or url.")
    folder = file.absolute().parent
    # Editors keep the file in a hidden folder of the project, such as .vscode or .cursor.
    workspace = folder.parent if folder.name.startswith(".") else folder
    servers = [read_entry(name, entry, workspace) for name, entry in named.items() if not entry.get("disabled")]
    if not servers:
        raise UsageError(f"mcpServers in {file} names no server that is enabled. Add one.")
    return servers


def read_entry(name: str, entry: Json, workspace: Path) -> ServerEntry:
    """One entry of `mcpServers`, with its variables filled in."""
    if "sse" in (entry.get("type"), entry.get("transport")):
        raise UsageError(f"The MCP server {name} uses the retired SSE transport. Give its streamable HTTP address.")
    try:
        if not all(isinstance(entry.get(key, []), list) for key in ("args", "disabledTools")):
            raise TypeError("no list")
        return ServerEntry(name, _address(name, entry, workspace), frozenset(entry.get("disabledTools", ())))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(
            f"The entry of the MCP server {name} cannot be read. Give it a url, or a command with a list of args. "
            "env and headers are mappings, and disabledTools is a list."
        ) from error


def _address(name: str, entry: Json, workspace: Path) -> ServerCommand | HttpAddress:
    known = dict(os.environ) | {
        "workspaceFolder": str(workspace),
        "workspaceFolderBasename": workspace.name,
        "userHome": str(Path.home()),
        "pathSeparator": os.sep,
        "/": os.sep,
    }

    def filled(value: object) -> str:
        return _VARIABLE.sub(lambda match: _value_of(match, known, name), str(value))

    env = _env_file(name, workspace / Path(filled(entry["envFile"])).expanduser()) if entry.get("envFile") else {}
    known = env | known
    env |= {key: filled(value) for key, value in entry.get("env", {}).items()}
    known = env | known
    if url := entry.get("url") or entry.get("serverUrl") or entry.get("httpUrl"):
        return HttpAddress(filled(url), {key: filled(value) for key, value in entry.get("headers", {}).items()})
    words = [filled(word) for word in (entry["command"], *entry.get("args", []))]
    return ServerCommand(words, env, filled(entry["cwd"]) if entry.get("cwd") else None)


def _value_of(match: re.Match[str], known: Mapping[str, str], server: str) -> str:
    variable = match["name"] or match["bare"]
    if match["default"] is not None:
        return known.get(variable) or match["default"]
    if variable in known:
        return known[variable]
    if variable.startswith("input:"):
        raise UsageError(
            f"The MCP server {server} takes {match[0]}, which only an editor can ask you for. "
            "Write ${env:NAME} in its place, and set that variable."
        )
    raise UsageError(f"The MCP server {server} needs the variable {variable}, which is not set. Set it, and try again.")


def _env_file(server: str, file: Path) -> dict[str, str]:
    from dotenv import dotenv_values  # Here, so that the GPU check starts on a machine that lacks it.

    if not file.is_file():
        raise UsageError(
            f"The envFile of the MCP server {server}, {file}, does not exist. Create it, or correct the path."
        )
    values = dotenv_values(file, interpolate=False, encoding="utf-8-sig")
    return {key: value for key, value in values.items() if value is not None}
