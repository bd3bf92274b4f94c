"""Python functions as tools. This needs the extra `agent`."""

from collections.abc import Callable

from langchain_core.tools import BaseTool, StructuredTool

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
