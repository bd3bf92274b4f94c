"""Finds a model call's request and response in a span, in each place where an instrumentation may put them.

A span often holds them twice. The vendor's own bodies come first, since the flat copies leave things out.
"""

import re
from collections.abc import Iterator
from typing import Any

from tooltune.data_prep.readers.bodies import MESSAGE_KEYS
from tooltune.data_prep.readers.settings import definitions, settings_in
from tooltune.data_prep.readers.spans.span import Event, Span, indexed, opened, opened_object
from tooltune.messages.faults import BadRecord
from tooltune.messages.keys import first_of
from tooltune.trace import Json

_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
_TRANSCRIPT = re.compile(r"(system|developer|user|human): ", re.IGNORECASE)
_MESSAGE_AS_TEXT = re.compile(r"""["']role["']: ?["'](user|assistant)""")
_NO_WORDS = ("", "None", "null", "undefined", "assistant: None")
_BEDROCK_PARTS = {"text", "toolUse", "toolResult", "reasoningContent"}
_FINISH_REASONS = ("gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason")


def requests_in(span: Span) -> Iterator[Json]:
    """The request, in each form that the span has of it."""
    attributes = _with_events(span)
    for value in (span.input, *map(attributes.get, ("gcp.vertex.agent.llm_request", "gen_ai.input.messages"))):
        yield from _as_request(opened(value))
    for key in ("ai.prompt.messages", "gen_ai.prompt"):
        yield from _as_request(opened(attributes.get(key)))
    if messages := indexed(attributes, "llm.input_messages"):
        yield {"messages": [_from_openinference(message) for message in messages]}
    if "gen_ai.prompt" not in attributes and (messages := indexed(attributes, "gen_ai.prompt")):
        yield {"messages": _tidied([_from_indexed(message) for message in messages])}
    if events := [(match[1], event) for event in _events(span) if (match := _MESSAGE_EVENT.fullmatch(event.name))]:
        yield {"messages": _tidied([{"role": role, **_body(event)} for role, event in events])}
    prompts = opened(attributes.get("llm.prompts"))
    text = prompts[0] if prompts and len(prompts) == 1 else opened(span.input or attributes.get("gen_ai.prompt"))
    if isinstance(text, str) and text.strip() not in _NO_WORDS:
        if _TRANSCRIPT.match(text) or _MESSAGE_AS_TEXT.search(text) or text.lstrip().startswith(("[{", '{"')):
            raise BadRecord("no_content", "the span holds its messages as one text, or cut short, so calls may be lost")
        yield {"messages": [{"role": "user", "content": text}]}


def responses_in(span: Span) -> Iterator[Any]:
    """The response, in each form that the span has of it."""
    attributes = _with_events(span)
    output = opened(span.output)
    for value in (output, opened(attributes.get("gcp.vertex.agent.llm_response"))):
        yield from _as_response(value)
    if choices := opened(attributes.get("gen_ai.output.messages")):
        yield {"choices": [{"message": each} for each in choices]}
    if messages := indexed(attributes, "llm.output_messages"):
        yield [_from_openinference(message) for message in messages]
    yield from _as_response(completion := opened(attributes.get("gen_ai.completion")))
    if completion is None and (messages := indexed(attributes, "gen_ai.completion")):
        yield _tidied([{"role": "assistant", **_from_indexed(message)} for message in messages])
    if choices := [_body(event) for event in _events(span) if event.name == "gen_ai.choice"]:
        yield {"choices": [_choice(each) for each in choices]}
    if attributes.keys() & {"ai.response.text", "ai.response.toolCalls"}:
        said = {"content": attributes.get("ai.response.text"), "reasoning": attributes.get("ai.response.reasoning")}
        yield {"role": "assistant", **said, "tool_calls": opened(attributes.get("ai.response.toolCalls"))}
    if isinstance(text := output or completion, str) and text.strip() not in _NO_WORDS:
        if text.lstrip().startswith(("[{", '{"')) or re.match(r"\w+\(\w+=", text) or _MESSAGE_AS_TEXT.search(text):
            raise BadRecord("no_content", "the span's output is cut short, or is an object's printed form")
        yield text


def settings_of(span: Span) -> Json:
    """The `tools`, `tool_choice` and `instructions` that stand apart from the request."""
    attributes = _with_events(span)
    listed: list[Any] = [each.get("tool.json_schema") for each in indexed(attributes, "llm.tools")]
    listed = listed or indexed(attributes, "llm.request.functions")
    named = map(attributes.get, ("gen_ai.tool.definitions", "mlflow.chat.tools", "ai.prompt.tools"))
    own = {
        "tools": next(filter(None, map(definitions, (listed, *named))), None),
        "tool_choice": attributes.get("ai.prompt.toolChoice"),
        "instructions": opened(attributes.get("gen_ai.system_instructions")),
    }
    parameters = map(attributes.get, ("llm.invocation_parameters", "model_request_parameters"))
    return settings_in(own, *parameters, *span.settings)


def responses_row(span: Span) -> Json | None:
    """A call of the Responses API as a logged request, since it may follow a response in another trace."""
    if '"response"' not in span.output if isinstance(span.output, str) else not isinstance(span.output, dict):
        return None
    response, given = opened_object(span.output), opened(span.input)
    request = given if isinstance(given, dict) else {"input": given}
    is_one = response.get("object") == "response" and request.get("input")
    return {"request": request, "response": response} if is_one else None


def finish_reason(span: Span) -> Any:
    reason = opened(first_of(span.attributes, *_FINISH_REASONS))
    reason = reason or first_of(opened_object(next(iter(span.settings), None)), "finishReason")
    return reason[0] if isinstance(reason, list) else reason


def _with_events(span: Span) -> Json:
    """An event may carry the same attributes as a span."""
    carried = (each for event in span.events for each in event.attributes.items() if each[0].startswith("gen_ai."))
    return dict(carried) | span.attributes if span.events else span.attributes


def _events(span: Span) -> list[Event]:
    """Pydantic AI once kept its events in one attribute."""
    listed = opened(span.attributes.get("events"))
    return span.events or [Event(str(each.get("event.name")), each) for each in listed or () if isinstance(each, dict)]


def _body(event: Event) -> Json:
    body = opened_object(event.attributes.get("gen_ai.event.content")) or event.attributes
    return {key: value for key, value in body.items() if "." not in key}


def _choice(choice: Json) -> Json:
    message = choice.get("message")
    whole = opened_object(message) or {"content": message}
    return {"finish_reason": choice.get("finish_reason"), "message": _tidied([{"role": "assistant", **whole}])[0]}


def _as_request(value: Any) -> Iterator[Json]:
    if isinstance(value, dict) and isinstance(value.get("kwargs"), dict) and "lc" not in value:
        value = value["kwargs"]  # A decorator logs the function's arguments.
    if isinstance(value, dict) and "role" in value:
        value = [value]
    if isinstance(value, list) and value:
        is_responses = any(isinstance(each, dict) and "call_id" in each for each in value)
        value = {"input" if is_responses else "messages": value}
    if isinstance(value, dict) and (key := next((key for key in MESSAGE_KEYS if value.get(key)), None)):
        rest = {name: item for name, item in value.items() if name not in MESSAGE_KEYS}
        yield rest | {key: _tidied(value[key]) if isinstance(value[key], list) else value[key]}


def _as_response(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and value.get("type") == "function_call":
        value = [value]
    if isinstance(value, dict) and value:
        if "message" in value and "index" in value:
            yield {"choices": [_choice(value)]}
        elif "role" in value or "tool_calls" in value and "type" not in value:
            yield _tidied([{"role": "assistant", **value}])[0]
        else:
            yield value
    elif isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        if all("toolName" in each and "type" not in each for each in value):
            yield {"role": "assistant", "tool_calls": value}
        elif all(each.get("type") in ("text", "tool_use", "thinking", "tool-call") for each in value):
            yield {"role": "assistant", "content": value}
        else:
            yield _tidied(value)


def _tidied(messages: list[Any]) -> list[Any]:
    """Undoes what instrumentations do to messages: notes under dotted keys, and calls or parts as JSON text."""
    tidy = []
    for message in messages:
        if isinstance(message, dict) and "role" in message:
            message = {key: value for key, value in message.items() if "." not in key}
            if message["role"] == "tool" and "tool_call_id" not in message:
                message["tool_call_id"] = message.get("id") if "type" not in message else None
            text = message.get("content")
            parts = opened(text) if isinstance(text, str) and text.startswith("[{") else None
            if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
                if all({"id", "function"} <= part.keys() for part in parts) and not message.get("tool_calls"):
                    message |= {"role": "assistant", "content": None, "tool_calls": parts, "tool_call_id": None}
                elif all(map(_is_part, parts)) and (message["role"] != "tool" or "toolResult" in parts[0]):
                    message |= {"role": "user" if message["role"] == "tool" else message["role"], "content": parts}
        tidy.append(message)
    return tidy


def _is_part(part: Json) -> bool:
    return part.get("type") in ("text", "tool_use", "tool_result", "image_url") or part.keys() <= _BEDROCK_PARTS


def _from_openinference(flat: Json) -> Json:
    flat = {key.removeprefix("message."): value for key, value in flat.items()}
    calls = [
        {"id": call.get("tool_call.id")} | {key: call.get(f"tool_call.function.{key}") for key in ("name", "arguments")}
        for call in indexed(flat, "tool_calls")
    ]
    if flat.get("function_call_name"):
        calls.append({"name": flat["function_call_name"], "arguments": flat.get("function_call_arguments_json")})
    parts = [
        {"type": part.get("message_content.type", "text"), "text": part.get("message_content.text")}
        for part in indexed(flat, "contents")
        if part.get("message_content.type") != "tool_use"  # It stands under `tool_calls` too.
    ]
    kept = {key: flat.get(key) for key in ("role", "name", "tool_call_id")}
    if kept["role"] == "user" and kept["tool_call_id"]:
        kept["role"] = "tool"
    return kept | {"content": parts or flat.get("content"), "tool_calls": calls}


def _from_indexed(flat: Json) -> Json:
    """As OpenLLMetry and the first GenAI conventions spell a message."""
    calls = [
        {key.removeprefix("function."): value for key, value in call.items()} for call in indexed(flat, "tool_calls")
    ]
    if "function_call.name" in flat:
        calls.append({"name": flat["function_call.name"], "arguments": flat.get("function_call.arguments")})
    return {key: value for key, value in flat.items() if "." not in key} | {"tool_calls": calls}
