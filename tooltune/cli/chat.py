"""`chat`: the agent in a terminal."""

import argparse
import logging
import os
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tooltune.errors import UsageError, first_line, require_extra
from tooltune.trace import NO_TOOL_FITS, Trace, Turn
from tooltune.utils.files import append_journal, dumps

# LangChain is an extra, so it is imported only once it is known to be installed.
if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import BaseMessage
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool

log = logging.getLogger(__name__)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(arguments: argparse.Namespace) -> None:
    require_extra("agent", "langgraph")
    import openai
    from langgraph.checkpoint.memory import InMemorySaver

    from tooltune.agent.executed import executed_tools
    from tooltune.agent.graph import create_agent

    tools = executed_tools([arguments.tools], arguments.tool_timeout)
    if arguments.save:  # Found to be writable now, not after the conversation.
        arguments.save.parent.mkdir(parents=True, exist_ok=True)
        append_journal(arguments.save, [])
    options = {name: getattr(arguments, name) for name in ("system", "examples", "shots", "similar", "max_steps")}
    agent = create_agent(_model(arguments), tools, checkpointer=InMemorySaver(), **options)
    thread: RunnableConfig = {"configurable": {"thread_id": "chat"}}
    log.info("Tools: %s. End with /quit or Ctrl-D.", ", ".join(tool.name for tool in tools))
    try:
        for line in _lines():
            for update in agent.stream({"messages": [("user", line)]}, thread, stream_mode="updates"):
                for node in update.values():
                    _show(node["messages"])
    except openai.OpenAIError as error:
        raise UsageError(
            f"{arguments.endpoint} failed ({first_line(error)}). Check the address, the model and the key."
        ) from error
    finally:
        if arguments.save and (messages := agent.get_state(thread).values.get("messages")):
            _save(arguments.save, messages, tools, arguments.system)


def _model(arguments: argparse.Namespace) -> "BaseChatModel":
    if arguments.endpoint:
        require_extra("agent", "langchain_openai")
        from langchain_openai import ChatOpenAI
        from pydantic import SecretStr

        key = SecretStr(os.environ.get("OPENAI_API_KEY", "none"))
        return ChatOpenAI(model=arguments.run, base_url=arguments.endpoint, api_key=key, timeout=120)
    from tooltune.agent.chat_model import ChatTooltune

    return ChatTooltune(
        model=arguments.run,
        no_tool_reply=arguments.no_tool_reply or NO_TOOL_FITS,
        trust_remote_code=arguments.trust_remote_code,
    )


def _lines() -> Iterator[str]:
    """What the user types, until /quit or the end of the input."""
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line == "/quit":
            return
        if line:
            yield line


def _show(messages: "list[BaseMessage]") -> None:
    for message in messages:
        lines = []
        if thought := message.additional_kwargs.get("reasoning_content"):
            lines.append(f"  thought: {thought}")
        for call in getattr(message, "tool_calls", ()):
            lines.append(f"  call: {call['name']}({dumps(call['args'])})")
        if message.text:
            lines.append(message.text if message.type == "ai" else f"  result: {message.text}")
        print(_CONTROL.sub("\ufffd", "\n".join(lines)), flush=True)  # A tool's result must not drive the terminal.


def _save(path: Path, messages: "list[BaseMessage]", tools: "list[BaseTool]", system: str | None) -> None:
    from tooltune.agent.messages import to_tools, to_turns

    turns = to_turns(messages)
    if system:
        turns = (Turn("system", system), *turns)
    trace = Trace(f"chat-{uuid.uuid4().hex[:8]}", to_tools(tools), turns)
    append_journal(path, [trace.to_json()])
    log.info("Saved the conversation to %s.", path)
