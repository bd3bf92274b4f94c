"""Requests and replies of `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import time
from itertools import count
from typing import Literal

from pydantic import BaseModel, Field, field_validator

from tooltune.inference.worker import Done
from tooltune.messages import BadRecord, responses_turns
from tooltune.serving.protocol import ApiError, Body, ReplyWriter, data_line, new_id, refusal, schema_of, whole_calls
from tooltune.trace import Call, Json, Turn
from tooltune.utils.files import dumps


class _TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(default=None, alias="schema")


class _Text(BaseModel):
    format: _TextFormat | None = None


class ResponsesBody(Body):
    input: str | list[Json] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: _Text | None = None
    previous_response_id: object = None
    conversation: object = None
    prompt: object = None
    background: Literal[False] | None = None
    top_logprobs: Literal[0] | None = None

    @field_validator("previous_response_id", "conversation", "prompt")
    @classmethod
    def _refuse_state(cls, value: object) -> None:
        if value is not None:
            raise ValueError("this server stores nothing, so send the whole conversation as input")

    def turns(self) -> tuple[Turn, ...]:
        try:
            return responses_turns(self.input, self.instructions)
        except BadRecord as bad:
            raise refusal(bad, "input") from bad

    def most_tokens(self) -> int | None:
        return self.max_output_tokens

    def answer_schema(self) -> Json | None:
        wanted = (self.text and self.text.format) or _TextFormat()
        return schema_of(wanted.type, wanted.json_schema, "text")

    def writer(self, model: str, no_tool_reply: str) -> ReplyWriter:
        return _ResponseWriter(model, no_tool_reply, self)


class _ResponseWriter(ReplyWriter):
    def __init__(self, model: str, no_tool_reply: str, body: ResponsesBody) -> None:
        super().__init__(model, no_tool_reply)
        self._envelope = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": body.instructions,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "status": "in_progress",
            "output": [],
        }
        self._numbers = count()
        self._message_id = new_id("msg_")
        # A stream's words come before anything else is known, so they are its first item.
        self._text_place = {"item_id": self._message_id, "output_index": 0, "content_index": 0}
        self._has_streamed_words = False

    def whole(self, done: Done) -> Json:
        output = _reasoning(done)
        if self.content(done):
            output.append(self._message(done))
        return self._finished(done, output + [_call(call) for call in whole_calls(done)])

    def opening(self) -> list[str]:
        return [self._event(kind, response=self._envelope) for kind in ("response.created", "response.in_progress")]

    def words(self, text: str) -> list[str]:
        events = []
        if not self._has_streamed_words:
            self._has_streamed_words = True
            item = {"id": self._message_id, "type": "message", "role": "assistant", "status": "in_progress"}
            events.append(self._event("response.output_item.added", output_index=0, item=item | {"content": []}))
            events.append(self._event("response.content_part.added", **self._text_place, part=_text_part("")))
        return [*events, self._event("response.output_text.delta", **self._text_place, delta=text, logprobs=[])]

    def closing(self, done: Done) -> list[str]:
        events = []
        output = []
        if text := self.content(done):
            output.append(self._message(done))
            events += [] if self._has_streamed_words else self.words(text)
            events.append(self._event("response.output_text.done", **self._text_place, text=text, logprobs=[]))
            events.append(self._event("response.content_part.done", **self._text_place, part=_text_part(text)))
            events.append(self._event("response.output_item.done", output_index=0, item=output[0]))
        for item in _reasoning(done) + [_call(call) for call in whole_calls(done)]:
            events += self._item_events(item, len(output))
            output.append(item)
        response = self._finished(done, output)
        return [*events, self._event(f"response.{response['status']}", response=response)]

    def failure(self, error: ApiError) -> list[str]:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return [self._event("response.failed", response=self._envelope | failed)]

    def _item_events(self, item: Json, index: int) -> list[str]:
        is_call = item["type"] == "function_call"
        empty = item | {"arguments": "", "status": "in_progress"} if is_call else item
        events = [self._event("response.output_item.added", output_index=index, item=empty)]
        if is_call:
            place = {"item_id": item["id"], "output_index": index}
            arguments = item["arguments"]
            events.append(self._event("response.function_call_arguments.delta", **place, delta=arguments))
            events.append(
                self._event("response.function_call_arguments.done", **place, name=item["name"], arguments=arguments)
            )
        return [*events, self._event("response.output_item.done", output_index=index, item=item)]

    def _event(self, kind: str, **fields: object) -> str:
        return f"event: {kind}\n" + data_line({"type": kind, "sequence_number": next(self._numbers), **fields})

    def _message(self, done: Done) -> Json:
        content = [_text_part(self.content(done))]
        return {
            "id": self._message_id,
            "type": "message",
            "role": "assistant",
            "status": _status(done),
            "content": content,
        }

    def _finished(self, done: Done, output: list[Json]) -> Json:
        usage = {
            "input_tokens": done.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": done.new_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": done.prompt_tokens + done.new_tokens,
        }
        why = {"reason": "max_output_tokens"} if done.reply.status == "cut_off" else None
        return self._envelope | {"status": _status(done), "incomplete_details": why, "output": output, "usage": usage}


def _status(done: Done) -> str:
    return "incomplete" if done.reply.status == "cut_off" else "completed"


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _reasoning(done: Done) -> list[Json]:
    if not done.reply.thought:
        return []
    content = [{"type": "reasoning_text", "text": done.reply.thought}]
    return [{"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": content}]


def _call(call: Call) -> Json:
    return {
        "id": new_id("fc_"),
        "type": "function_call",
        "call_id": new_id("call_"),
        "name": call.name,
        "arguments": dumps(call.arguments),
        "status": "completed",
    }
