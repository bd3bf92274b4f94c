"""Python functions as tools. This needs the extra `agent`."""

import inspect
from collections.abc import Callable
from types import ModuleType

from langchain_core.tools import BaseTool, StructuredTool

from tooltune.errors import UsageError
from tooltune.tools import calculator
from tooltune.usercode import import_file

ToolLike = BaseTool | Callable[..., object]


def as_tool(tool: ToolLike) -> BaseTool:
    """A function's signature becomes the schema, and its docstring the descriptions."""
    if isinstance(tool, BaseTool):
        return tool
    try:
        return StructuredTool.from_function(tool, parse_docstring=True)
    except ValueError:  # No docstring, or one that does not describe the arguments.
        description = tool.__doc__ or tool.__name__.replace("_", " ")
        return StructuredTool.from_function(tool, description=description)


def tools_in(file: str) -> list[BaseTool]:
    """The public functions and LangChain tools of a Python file. The name `calculator` gives the built-in ones."""
    module = calculator if file == "calculator" else import_file(file)
    public = [value for name, value in vars(module).items() if not name.startswith("_")]
    tools = [as_tool(value) for value in public if _is_tool(value, module)]
    if not tools:
        raise UsageError(f"{file} defines no public function or LangChain tool. Add one.")
    return tools


def _is_tool(value: object, module: ModuleType) -> bool:
    """A function that the file only imports is not one of its tools."""
    return isinstance(value, BaseTool) or (inspect.isfunction(value) and value.__module__ == module.__name__)
