"""What a user's Python file offers. Classes are known by name, so that their slow libraries need no import."""

import inspect
from types import ModuleType
from typing import Any

from tooltune.tools import calculator
from tooltune.utils.usercode import import_file

# Public functions are tools, so the check of the final state has a private name.
CHECK = "_check_task"


def open_file(file: str) -> ModuleType:
    """The name `calculator` gives the built-in tools."""
    return calculator if file == "calculator" else import_file(file)


def _is_a(value: object, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(value).__mro__)


def public_tools(module: ModuleType) -> list[Any]:
    """Its LangChain tools, and its public functions. A function that it only imports is not one of them."""
    public = [value for name, value in vars(module).items() if not name.startswith("_")]
    return [
        value
        for value in public
        if _is_a(value, "BaseTool") or (inspect.isfunction(value) and value.__module__ == module.__name__)
    ]


def mcp_server(module: ModuleType) -> Any:
    """The MCP server that it defines, or None."""
    return next((value for value in vars(module).values() if _is_a(value, "MCPServer", "FastMCP")), None)
