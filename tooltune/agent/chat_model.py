"""A tooltune adapter as a LangChain chat model."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from pydantic import PrivateAttr

from tooltune.agent.messages import ToolSpec, to_tools, to_turns
from tooltune.config import ModelConfig, TargetConfig
from tooltune.formats.grammar import Constraint
from tooltune.inference import adapters, models
from tooltune.inference.request import Request, Sampling
from tooltune.inference.worker import Done, Worker
from tooltune.trace import NO_TOOL_FITS, Json, Reply


class ChatTooltune(BaseChatModel):
    """`model` is a run folder, an adapter, an export or a Hub id. Calls from several threads are batched."""

    model: str | Path
    guided: bool = True
    max_new_tokens: int = 512
    no_tool_reply: str = NO_TOOL_FITS
    trust_remote_code: bool = False
    _worker: Worker = PrivateAttr()
    _has_grammar: bool = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        spec = adapters.find(str(self.model), ModelConfig(trust_remote_code=self.trust_remote_code), TargetConfig())
        loaded = models.load(spec)
        self._has_grammar = loaded.fmt.has_grammar
        self._worker = Worker(loaded)

    @property
    def _llm_type(self) -> str:
        return "tooltune"

    def bind_tools(
        self, tools: Sequence[ToolSpec], *, tool_choice: str | bool | Json | None = None, **options: Any
    ) -> Runnable[Any, AIMessage]:
        choice = "required" if tool_choice in ("any", True) else tool_choice or None
        return self.bind(tools=[tool.as_written() for tool in to_tools(tools)], tool_choice=choice, **options)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **options: Any,
    ) -> ChatResult:
        tools = to_tools(options.get("tools", ()))
        choice = options.get("tool_choice")
        constraint = Constraint.for_choice(choice, tools, options.get("parallel_tool_calls", True))
        # Only a grammar can force a choice of tool. Otherwise one is used where the format has it.
        guided = choice not in (None, "auto") or (self.guided and self._has_grammar)
        sampling = Sampling(self.max_new_tokens)
        request = Request(tools, to_turns(messages), constraint if guided else None, sampling=sampling)
        done = self._worker.ask(request, tuple(stop or ()))
        return ChatResult(generations=[ChatGeneration(message=self._message(done))])

    def _message(self, done: Done) -> AIMessage:
        reply = done.reply
        ending = _finish_reason(reply)
        declined = ending == "stop" and not reply.content
        if ending in ("length", "malformed"):
            words = reply.content or reply.text
            calls = []
        else:
            words = self.no_tool_reply if declined else reply.content
            calls = [
                {"name": call.name, "args": call.arguments, "id": f"call_{uuid.uuid4().hex[:24]}"}
                for call in reply.calls or ()
            ]
        return AIMessage(
            words,
            tool_calls=calls,
            additional_kwargs={"reasoning_content": reply.thought} if reply.thought else {},
            response_metadata={"finish_reason": ending, "no_tool_fits": declined},
            usage_metadata={
                "input_tokens": done.prompt_tokens,
                "output_tokens": done.new_tokens,
                "total_tokens": done.prompt_tokens + done.new_tokens,
            },
        )


def _finish_reason(reply: Reply) -> str:
    if reply.status != "ok":
        return "length"
    if reply.calls is None:
        return "malformed"
    return "tool_calls" if reply.calls else "stop"
