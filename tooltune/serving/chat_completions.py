"""Requests and replies of `/v1/chat/completions`."""

import time
from typing import Literal

from pydantic import BaseModel, Field

from tooltune.inference.worker import Done
from tooltune.messages import BadRecord, chat_turns
from tooltune.serving.protocol import ApiError, Body, ReplyWriter, data_line, new_id, refusal, schema_of, whole_calls
from tooltune.trace import Json, Turn
from tooltune.utils.files import dumps

_END = "data: [DONE]\n\n"


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = None


class ChatBody(Body):
    messages: list[Json] = Field(min_length=1)
    stream_options: Json | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    response_format: _ResponseFormat | None = None
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    functions: None = None

    def turns(self) -> tuple[Turn, ...]:
        try:
            return chat_turns(self.messages)
        except BadRecord as bad:
            raise refusal(bad, "messages") from bad

    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def answer_schema(self) -> Json | None:
        wanted = self.response_format or _ResponseFormat()
        return schema_of(wanted.type, (wanted.json_schema or {}).get("schema"), "response_format")

    def stops(self) -> tuple[str, ...]:
        listed = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return tuple(text for text in listed if text)

    def writer(self, model: str, no_tool_reply: str) -> ReplyWriter:
        return _ChatWriter(model, no_tool_reply, bool((self.stream_options or {}).get("include_usage")))


class _ChatWriter(ReplyWriter):
    def __init__(self, model: str, no_tool_reply: str, streams_usage: bool) -> None:
        super().__init__(model, no_tool_reply)
        self._streams_usage = streams_usage
        self._envelope = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": model}

    def whole(self, done: Done) -> Json:
        calls = _calls(done)
        message: Json = {"role": "assistant", "content": self.content(done) or (None if calls else "")}
        if done.reply.thought:
            message["reasoning_content"] = done.reply.thought
        if calls:
            message["tool_calls"] = calls
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(done), "logprobs": None}
        return self._envelope | {"object": "chat.completion", "choices": [choice], "usage": _usage(done)}

    def opening(self) -> list[str]:
        return [self._delta({"role": "assistant", "content": ""})]

    def words(self, text: str) -> list[str]:
        return [self._delta({"content": text})]

    def closing(self, done: Done) -> list[str]:
        events = []
        if done.reply.thought:
            events.append(self._delta({"reasoning_content": done.reply.thought}))
        if self.content(done) != done.reply.content:
            events += self.words(self.content(done))
        events += [self._delta({"tool_calls": [{"index": index, **call}]}) for index, call in enumerate(_calls(done))]
        events.append(self._delta({}, _finish_reason(done)))
        if self._streams_usage:
            events.append(self._chunk(choices=[], usage=_usage(done)))
        return [*events, _END]

    def failure(self, error: ApiError) -> list[str]:
        return [data_line(error.body), _END]

    def _delta(self, delta: Json, finish_reason: str | None = None) -> str:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: object) -> str:
        return data_line(self._envelope | {"object": "chat.completion.chunk", **fields})


def _calls(done: Done) -> list[Json]:
    return [
        {"id": new_id("call_"), "type": "function", "function": {"name": call.name, "arguments": dumps(call.arguments)}}
        for call in whole_calls(done)
    ]


def _finish_reason(done: Done) -> str:
    if done.reply.status == "cut_off":
        return "length"
    return "tool_calls" if done.reply.calls else "stop"


def _usage(done: Done) -> Json:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.new_tokens,
        "total_tokens": done.prompt_tokens + done.new_tokens,
    }
