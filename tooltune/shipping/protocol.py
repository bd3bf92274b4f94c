"""OpenAI's chat completion requests and replies."""

import time
import uuid
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from tooltune.data_prep.ledger import BadRecord, Dropped
from tooltune.data_prep.literals import check_value
from tooltune.data_prep.readers.openai import read_openai
from tooltune.data_prep.reading import attempt
from tooltune.files import dumps
from tooltune.formats.base import DECODER
from tooltune.formats.grammar import Constraint
from tooltune.generation.request import Request
from tooltune.generation.worker import Done
from tooltune.trace import Json, Tool


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Body(BaseModel):
    messages: list[Json] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: str | list[str] | None = None
    # Options that would change the reply are refused, not ignored.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    functions: None = None

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))


def read_body(raw: bytes) -> Body:
    try:
        value = check_value(DECODER.decode(raw.decode()))
        dumps(value).encode()
        return Body.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(400, f"{param or 'The body'} is invalid or not supported: {first['msg']}.", param) from error
    except (ValueError, RecursionError, BadRecord) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from error


def to_request(body: Body, no_tool_reply: str) -> Request:
    trace = attempt(read_openai, {"messages": body.messages, "tools": body.tools}, set())
    if isinstance(trace, Dropped):
        raise ApiError(
            400, f"{trace.reason}: {trace.detail}", "tools" if trace.reason == "invalid_tools" else "messages"
        )
    # Our own sentence goes back to the model as the empty reply that it stood for.
    turns = [
        replace(turn, content="") if (turn.role, turn.content) == ("assistant", no_tool_reply) else turn
        for turn in trace.turns
    ]
    return Request(trace.tools, tuple(turns), _constraint(body, trace.tools))


def _constraint(body: Body, tools: tuple[Tool, ...]) -> Constraint:
    try:
        return Constraint.for_choice(body.tool_choice, tools, body.parallel_tool_calls is not False)
    except ValueError as error:
        raise ApiError(400, str(error), "tool_choice") from error


@dataclass
class Completion:
    """Builds one reply, whole or as chunks."""

    model: str
    no_tool_reply: str
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))

    def _envelope(self, kind: str, **rest: Any) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, **rest}

    def message(self, done: Done) -> Json:
        reply = done.reply
        calls = [
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": call.name, "arguments": dumps(call.arguments)},
            }
            for call in (reply.calls or () if reply.status == "ok" else ())
        ]
        silent = self.no_tool_reply if reply.status == "ok" else ""
        message: Json = {"role": "assistant", "content": reply.content or (None if calls else silent)}
        return (
            message
            | ({"reasoning_content": reply.thought} if reply.thought else {})
            | ({"tool_calls": calls} if calls else {})
        )

    def whole(self, done: Done) -> Json:
        choice = {"index": 0, "message": self.message(done), "finish_reason": _finish_reason(done), "logprobs": None}
        return self._envelope("chat.completion", choices=[choice], usage=_usage(done))

    def chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        return self._envelope(
            "chat.completion.chunk", choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        )

    def last_chunks(self, done: Done, with_usage: bool) -> list[Json]:
        """Calls are sent whole, so that a client never holds half of one."""
        message = self.message(done)
        deltas = [{"reasoning_content": done.reply.thought}] if done.reply.thought else []
        deltas += [{"content": message["content"]}] if message["content"] and not done.reply.content else []
        chunks = [self.chunk(delta) for delta in deltas]
        chunks += [
            self.chunk({"tool_calls": [{"index": n, **call}]}) for n, call in enumerate(message.get("tool_calls", ()))
        ]
        chunks.append(self.chunk({}, _finish_reason(done)))
        return chunks + [self._envelope("chat.completion.chunk", choices=[], usage=_usage(done))] * with_usage


def _finish_reason(done: Done) -> str:
    return "length" if done.reply.status == "cut_off" else "tool_calls" if done.reply.calls else "stop"


def _usage(done: Done) -> Json:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.new_tokens,
        "total_tokens": done.prompt_tokens + done.new_tokens,
    }
