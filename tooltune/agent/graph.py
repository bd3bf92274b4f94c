"""The loop: `llm` proposes calls and `action` runs them, until the model answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.tool import InvalidToolCall, ToolCall
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Checkpointer

from tooltune.agent.executed import executed_tools
from tooltune.agent.messages import from_turns
from tooltune.data_prep.pipeline import traces_at
from tooltune.errors import UsageError
from tooltune.inference.request import Request
from tooltune.inference.shots import Shots, with_every_result
from tooltune.tools.executor import describe_tool_error, no_such_tool
from tooltune.tools.functions import ToolLike, as_tool
from tooltune.trace import Turn

# Marks a user message that the agent wrote itself, to ask for a reply again.
_RETRY = "agent_retry"

Update = dict[str, list[BaseMessage]]


def create_agent(
    model: str | Path | BaseChatModel,
    tools: str | Path | Sequence[ToolLike | str | Path],
    *,
    system: str | None = None,
    examples: str | Path | None = None,
    shots: int = 2,
    similar: bool = False,
    checkpointer: Checkpointer = None,
    max_steps: int = 10,
    tool_timeout: float | None = None,
) -> CompiledStateGraph[Any]:
    """A compiled LangGraph over `{"messages": [...]}`. `max_steps` limits the model's replies to one user message.

    A text or a path among the tools names a Python file or MCP servers, and `tool_timeout` limits each call to those.
    """
    given = [tools] if isinstance(tools, str | Path) else tools
    sources = [each for each in given if isinstance(each, str | Path)]
    found = [as_tool(each) for each in given if not isinstance(each, str | Path)]
    found += executed_tools(sources, tool_timeout)
    by_name = {tool.name: tool for tool in found}
    if len(by_name) < len(found):
        raise UsageError("Two tools have the same name. Rename one.")
    chooser = Shots(traces_at(examples), shots, similar) if examples else None
    if isinstance(model, str | Path):
        from tooltune.agent.chat_model import ChatTooltune

        model = ChatTooltune(model=model)
    nodes = _Nodes(model, by_name, system, chooser, max_steps)

    graph = StateGraph(MessagesState)
    graph.add_node("llm", nodes.llm)
    graph.add_node("action", nodes.action)
    graph.add_edge(START, "llm")
    graph.add_conditional_edges("llm", _after_reply, ["action", END])
    graph.add_edge("action", "llm")
    return graph.compile(checkpointer).with_config(recursion_limit=2 * max_steps + 3)


class _Nodes:
    def __init__(
        self, model: BaseChatModel, tools: dict[str, BaseTool], system: str | None, shots: Shots | None, max_steps: int
    ) -> None:
        self._model = model.bind_tools(list(tools.values()))
        self._is_local = getattr(model, "_llm_type", None) == "tooltune"
        self._tools = tools
        self._system = [SystemMessage(system)] if system else []
        self._shots = shots
        self._max_steps = max_steps

    def llm(self, state: MessagesState, config: RunnableConfig) -> Update:
        recent = _since_the_query(state["messages"])
        if sum(message.type == "ai" for message in recent) >= self._max_steps:
            words = f"Stopped after {self._max_steps} steps with no answer."
            return {"messages": [AIMessage(words, response_metadata={"finish_reason": "step_limit"})]}
        messages = [*self._system, *self._examples(recent), *state["messages"]]
        return {"messages": [self._model.invoke(messages, config)]}

    def _examples(self, recent: Sequence[BaseMessage]) -> list[BaseMessage]:
        if self._shots is None:
            return []
        *examples, _query = self._shots.add(Request((), (Turn("user", recent[0].text),))).turns
        return from_turns(examples if self._is_local else with_every_result(examples))

    def action(self, state: MessagesState, config: RunnableConfig) -> Update:
        reply = cast(AIMessage, state["messages"][-1])
        calls: list[ToolCall | InvalidToolCall] = [*reply.tool_calls, *reply.invalid_tool_calls]
        if not calls:
            return {"messages": [HumanMessage("Error: that reply is not in the required format.", name=_RETRY)]}
        return {"messages": [self._result(call, config) for call in calls]}

    def _result(self, call: ToolCall | InvalidToolCall, config: RunnableConfig) -> ToolMessage:
        """Whatever goes wrong is the result, so that the model can try again."""
        tool = self._tools.get(call["name"] or "")
        if tool is None:
            return _error(call, no_such_tool(str(call["name"]), self._tools))
        if call["type"] == "invalid_tool_call":
            return _error(call, "the arguments are not valid JSON")
        if unknown := call["args"].keys() - tool.args.keys():
            return _error(call, f"{tool.name} has no argument {min(unknown)}. It takes: {', '.join(tool.args)}")
        try:
            return tool.invoke(call, config)
        except GraphBubbleUp:  # LangGraph's own signal, as for an interrupt.
            raise
        except Exception as error:
            return _error(call, describe_tool_error(error))


def _error(call: ToolCall | InvalidToolCall, problem: str) -> ToolMessage:
    return ToolMessage(f"Error: {problem}", tool_call_id=call["id"] or "", name=call["name"], status="error")


def _since_the_query(messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    """The user's latest message, and all that follows it."""
    queries = [index for index, message in enumerate(messages) if message.type == "human" and message.name != _RETRY]
    return messages[queries[-1] :] if queries else messages


def _after_reply(state: MessagesState) -> str:
    reply = cast(AIMessage, state["messages"][-1])
    is_malformed = reply.response_metadata.get("finish_reason") == "malformed"
    return "action" if reply.tool_calls or reply.invalid_tool_calls or is_malformed else END
