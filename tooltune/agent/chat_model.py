"""A tooltune adapter as a LangChain chat model."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from pydantic import PrivateAttr

from tooltune.agent.messages import to_tools, to_turns
from tooltune.config import ModelConfig, TargetConfig
from tooltune.formats.grammar import Constraint
from tooltune.generation import adapters, models
from tooltune.generation.request import Request, Sampling
from tooltune.generation.worker import Worker
from tooltune.trace import NO_TOOL_FITS


class ChatTooltune(BaseChatModel):
    """`model` is a run folder, an adapter, an export or a Hub id. Calls from several threads are batched."""

    model: str | Path
    guided: bool = True
    max_new_tokens: int = 512
    no_tool_reply: str = NO_TOOL_FITS
    trust_remote_code: bool = False
    _worker: Worker = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        subject = adapters.find(str(self.model), ModelConfig(trust_remote_code=self.trust_remote_code), TargetConfig())
        self._worker = Worker(models.load(subject))

    @property
    def _llm_type(self) -> str:
        return "tooltune"

    def bind_tools(self, tools: Sequence[Any], *, tool_choice: Any = None, **options: Any) -> Runnable[Any, AIMessage]:
        choice = "required" if tool_choice in ("any", True) else tool_choice or None
        return self.bind(tools=[tool.to_json() for tool in to_tools(tools)], tool_choice=choice, **options)

    def _generate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        tools, choice = to_tools(options.get("tools", ())), options.get("tool_choice")
        constraint = Constraint.for_choice(choice, tools, options.get("parallel_tool_calls", True))
        guided = self.guided or choice not in (None, "auto")
        sampling = Sampling(self.max_new_tokens)
        request = Request(tools, to_turns(messages), constraint if guided else None, sampling=sampling)
        done = self._worker.ask(request, tuple(stop or ()))
        reply = done.reply
        sound = reply.status == "ok" and reply.calls is not None
        calls = [
            {"name": call.name, "args": call.arguments, "id": f"call_{uuid.uuid4().hex[:24]}"}
            for call in reply.calls or ()
            if sound
        ]
        declined = sound and not calls and not reply.content
        ending = "length" if reply.status != "ok" else "tool_calls" if calls else "stop" if sound else "malformed"
        message = AIMessage(
            self.no_tool_reply if declined else reply.content if sound else reply.content or reply.text,
            tool_calls=calls,
            additional_kwargs={"reasoning_content": reply.thought} if reply.thought else {},
            response_metadata={"finish_reason": ending, "no_tool_fits": declined},
            usage_metadata={
                "input_tokens": done.prompt_tokens,
                "output_tokens": done.new_tokens,
                "total_tokens": done.prompt_tokens + done.new_tokens,
            },
        )
        return ChatResult(generations=[ChatGeneration(message=message)])
