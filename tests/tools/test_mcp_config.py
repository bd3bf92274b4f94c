"""MCP files as clients write them, and results as servers send them."""

import json
import sys
from contextlib import closing

import pytest

from tests import standins
from tooltune.data_prep.tool_lists import executor_for, open_tools
from tooltune.errors import UsageError
from tooltune.tools.executor import Session
from tooltune.tools.mcp_config import servers_in
from tooltune.trace import Call

SERVER = """
import os
from mcp import types
from mcp.server import MCPServer

server = MCPServer("test")

@server.tool()
def variable(name: str) -> str:
    return os.environ[name]

@server.tool()
def rows() -> list[dict]:
    return [{"id": 1}, {"id": 2}]

@server.tool()
def find() -> types.CallToolResult:
    words = types.TextContent(type="text", text="Found one.")
    return types.CallToolResult(content=[words], structured_content={"id": 7})

@server.tool()
def wipe() -> str:
    return "wiped"

server.run()
"""


def test_an_editors_file_starts_its_server_and_no_part_of_a_result_is_lost(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_PYTHON", sys.executable)
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / ".env").write_text('\ufeffexport SITE="north # 2"\n# A comment.\nTIER=file\n')
    (tmp_path / ".vscode").mkdir()
    (tmp_path / ".vscode/mcp.json").write_text(
        """\ufeff// Our servers.
        {"servers": {
          "test": {
            "type": "stdio", /* not sse */
            "command": "${env:TEST_PYTHON}",
            "args": ["${workspaceFolder}${/}server.py"],
            "envFile": "${workspaceFolder}/.env",
            "env": {"TIER": "${TEST_UNSET:-http://gold}"},
            "disabledTools": ["wipe"],
          },
          "off": {"command": "${TEST_UNSET}", "disabled": true},
        }}"""
    )
    executor = executor_for([tmp_path / ".vscode/mcp.json"], 60)
    assert [tool.name for tool in executor.tools] == ["variable", "rows", "find"]
    with closing(Session(executor)) as session:
        values = [session.call(Call("variable", {"name": name})).text for name in ("SITE", "TIER")]
        assert values == ["north # 2", "http://gold"]
        assert session.call(Call("wipe", {})).failed
        assert session.call(Call("find", {})).text == 'Found one.\n{"id": 7}'
        assert session.call(Call("rows", {})).text.count('"id"') == 2


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("Bearer ${TEST_UNSET}", "variable TEST_UNSET, which is not set"),
        ("Bearer ${env:TEST_UNSET}", "variable TEST_UNSET, which is not set"),
        ("Bearer $TEST_UNSET", "variable TEST_UNSET, which is not set"),
        ("${input:key}", "only an editor"),
    ],
)
def test_an_unset_variable_is_never_sent(tmp_path, value, message):
    asked = []
    with standins.serving(lambda *request: asked.append(request) or (404, b"")) as url:
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"a": {"url": url, "headers": {"Key": value}}}}))
        with pytest.raises(UsageError, match=message):
            open_tools(tmp_path / "mcp.json")
    assert not asked


def test_a_dollar_sign_that_names_no_variable_stays(tmp_path):
    args = ["pa$SWORD", "$1", "5$", "$ref"]
    (entry,) = servers_in(tmp_path / "mcp.json", json.dumps({"mcpServers": {"a": {"command": "x", "args": args}}}))
    assert entry.address.words == ["x", *args]


def test_a_missing_env_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"\.env, does not exist"):
        servers_in(tmp_path / "mcp.json", '{"mcpServers": {"a": {"command": "x", "envFile": ".env"}}}')


def test_a_parameter_named_servers_makes_no_configuration(tmp_path):
    line = json.dumps({"name": "ping", "parameters": {"type": "object", "properties": {"servers": {"enum": ["a"]}}}})
    (tmp_path / "tools.jsonl").write_text(line + "\n" + line.replace("ping", "stop"))
    assert [tool.name for tool in open_tools(tmp_path / "tools.jsonl").tools] == ["ping", "stop"]


def test_a_server_that_wants_a_key_says_401():
    with standins.serving(lambda *_: (401, b"")) as url, pytest.raises(UsageError, match="401 Unauthorized.*valid key"):
        open_tools(f"{url}/mcp")
