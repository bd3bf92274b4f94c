"""The loop: `llm` proposes calls and `action` runs them, until the model answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from langgraph.graph import END, START, MessagesState, StateGraph
from pydantic import ValidationError

from tooltune.agent.messages import from_turns
from tooltune.errors import UsageError
from tooltune.evaluation.suite import traces_at
from tooltune.generation.request import Request
from tooltune.generation.shots import Shots
from tooltune.tools.functions import as_tool
from tooltune.trace import Turn

_RETRY = "agent_retry"


def _run(call: Any, tools: dict[str, BaseTool], config: RunnableConfig) -> ToolMessage:
    """Whatever goes wrong is the result, so that the model can try again."""
    tool = tools.get(call["name"])
    if tool is None:
        problem = f"there is no tool {call['name']}. The tools are: {', '.join(tools)}"
    elif call["type"] == "invalid_tool_call":
        problem = "the arguments are not valid JSON"
    elif unknown := call["args"].keys() - tool.args.keys():
        problem = f"{tool.name} has no argument {min(unknown)}. It takes: {', '.join(tool.args)}"
    else:
        try:
            return tool.invoke(call, config)
        except GraphBubbleUp:
            raise
        except ValidationError as error:
            problem = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    return ToolMessage(f"Error: {problem}", tool_call_id=call["id"] or "", name=call["name"], status="error")


def _this_turn(messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    asked = [index for index, message in enumerate(messages) if message.type == "human" and message.name != _RETRY]
    return messages[asked[-1] if asked else 0 :]


def _needs_action(message: Any) -> bool:
    return (
        bool(message.tool_calls or message.invalid_tool_calls)
        or message.response_metadata.get("finish_reason") == "malformed"
    )


def create_agent(
    model: str | Path | BaseChatModel,
    tools: Sequence[Any],
    *,
    system: str | None = None,
    examples: str | Path | None = None,
    shots: int = 2,
    similar: bool = False,
    checkpointer: Any = None,
    max_steps: int = 10,
) -> Any:
    """A compiled LangGraph over `{"messages": [...]}`. `max_steps` limits the model's replies to one user message."""
    by_name = {tool.name: tool for tool in map(as_tool, tools)}
    if len(by_name) < len(tools):
        raise UsageError("Two tools have the same name. Rename one.")
    chooser = Shots(traces_at(str(examples)), shots, similar) if examples else None
    if isinstance(model, str | Path):
        from tooltune.agent.chat_model import ChatTooltune

        model = ChatTooltune(model=model)
    bound = model.bind_tools(list(by_name.values()))

    def llm(state: MessagesState, config: RunnableConfig) -> dict[str, list[Any]]:
        turn = _this_turn(state["messages"])
        if sum(message.type == "ai" for message in turn) >= max_steps:
            ending = {"finish_reason": "step_limit"}
            return {
                "messages": [AIMessage(f"Stopped after {max_steps} steps with no answer.", response_metadata=ending)]
            }
        lead: list[BaseMessage] = [SystemMessage(system)] if system else []
        if chooser:
            lead += from_turns(chooser.add(Request((), (Turn("user", turn[0].text),))).turns[:-1])
        return {"messages": [bound.invoke([*lead, *state["messages"]], config)]}

    def action(state: MessagesState, config: RunnableConfig) -> dict[str, list[Any]]:
        last: Any = state["messages"][-1]
        results = [_run(call, by_name, config) for call in [*last.tool_calls, *last.invalid_tool_calls]]
        return {"messages": results or [HumanMessage("Error: that reply is not in the required format.", name=_RETRY)]}

    graph = StateGraph(MessagesState).add_node("llm", llm).add_node("action", action)
    graph.add_edge(START, "llm").add_edge("action", "llm")
    graph.add_conditional_edges(
        "llm", lambda state: "action" if _needs_action(state["messages"][-1]) else END, ["action", END]
    )
    return graph.compile(checkpointer).with_config(recursion_limit=2 * max_steps + 3)
