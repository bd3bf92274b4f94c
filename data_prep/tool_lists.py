"""The tool list that the user gives for records that have none."""

from pathlib import Path
from typing import Any

from tooltune.data_prep.containers import entries
from tooltune.errors import UsageError, require_extra
from tooltune.messages import BadRecord, request_tools
from tooltune.trace import Tool

_WANTED = "Give a .py file, or a JSON file with an OpenAI tool list or an MCP tools/list reply."
_SAVE_THE_LIST = "Save the server's tools/list reply as a JSON file, and name that."


def load_tools(name: str | Path | None) -> tuple[Tool, ...]:
    """The tools of a Python file, or of a file of schemas. No name gives no tools."""
    if not name:
        return ()
    if str(name).startswith(("http://", "https://")):
        raise UsageError(f"{name} is a live MCP server, and tooltune cannot list its tools. {_SAVE_THE_LIST}")
    path = Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"The tool list {name} is not a file. {_WANTED}")
    try:
        tools = request_tools(_in_python(path) if path.suffix == ".py" else _in_json(path))
    except BadRecord as bad:
        raise UsageError(f"{name} is not a tool list: {bad}. {_WANTED}") from bad
    if not tools:
        raise UsageError(f"{name} lists no tool. {_WANTED}")
    return tools


def _in_python(path: Path) -> list[Any]:
    require_extra("agent", "langchain_core")
    from langchain_core.utils.function_calling import convert_to_openai_tool

    from tooltune.tools.functions import tools_in

    return [convert_to_openai_tool(tool) for tool in tools_in(str(path))]


def _in_json(path: Path) -> list[Any]:
    listed: list[Any] = []
    for position, value, dropped in entries(path, lambda value: isinstance(value, dict)):
        if dropped:
            raise BadRecord(dropped.reason, f"{position}: {dropped.detail}")
        if not isinstance(value, dict):
            raise BadRecord("invalid_tools", f"{position} is not an object")
        if "mcpServers" in value:
            raise UsageError(f"{path} names live MCP servers, and tooltune cannot list their tools. {_SAVE_THE_LIST}")
        reply = value["result"] if isinstance(value.get("result"), dict) else value
        if reply.get("nextCursor"):
            raise UsageError(f"{path} holds one page of a tools/list reply. Put the tools of all pages in one list.")
        listed += reply["tools"] if isinstance(reply.get("tools"), list) else [value]
    return listed
