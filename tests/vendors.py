"""Writes a trace as each vendor's logs hold it, through the vendor's own types where it has them.

Each writer gives the rows of one trace. Results are written in reverse wherever the format names their calls.
"""

import json
from dataclasses import dataclass, replace
from functools import cache

from tooltune.trace import Turn


@dataclass
class Step:
    """An assistant turn with the id of each call, and its results as (id, name, text). Or a turn of the user's."""

    turn: Turn
    calls: list
    results: list


def steps(trace):
    found = []
    for index, turn in enumerate(trace.turns):
        if turn.role in ("user", "assistant"):
            calls = [(f"id_{index}_{number}", call) for number, call in enumerate(turn.calls)]
            answers = zip(calls, trace.turns[index + 1 :], strict=False)
            results = [(key, call.name, answer.content) for (key, call), answer in answers]
            found.append(Step(turn, calls, results[::-1]))
    return found


def system_of(trace):
    return trace.turns[0].content if trace.turns[0].role == "system" else None


def requests_of(trace):
    """For each assistant turn, the trace up to and with it. Clients send earlier turns back without their thoughts."""
    for index in trace.targets:
        history = [replace(turn, thought="") for turn in trace.turns[:index]]
        yield replace(trace, turns=(*history, trace.turns[index]))


def functions(trace):
    return [tool.to_json()["function"] for tool in trace.tools]


def openai_chat(trace):
    from openai.types.chat import ChatCompletionMessage

    messages = [{"role": "developer", "content": system_of(trace)}] if system_of(trace) else []
    for step in steps(trace):
        turn = step.turn
        if turn.role == "user":
            messages.append({"role": "user", "content": [{"type": "text", "text": turn.content}]})
            continue
        calls = [
            {"id": key, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
            for key, call in step.calls
        ]
        message = ChatCompletionMessage(
            role="assistant", content=turn.content or None, tool_calls=calls or None, reasoning_content=turn.thought
        )
        messages.append(message.model_dump())
        messages += [{"role": "tool", "tool_call_id": key, "content": text} for key, _, text in step.results]
    return [{"messages": messages, "tools": [tool.to_json() for tool in trace.tools]}]


def openai_pairs(trace):
    from openai.types.chat import ChatCompletion

    rows = []
    for request in requests_of(trace):
        (body,) = openai_chat(request)
        choice = {"index": 0, "finish_reason": "stop", "message": body["messages"].pop()}
        response = ChatCompletion(id="r", choices=[choice], created=0, model="m", object="chat.completion")
        rows.append({"request": {"model": "m", **body}, "response": response.model_dump()})
    return rows[::-1]


def prompt_completion(trace):
    rows = []
    for request in requests_of(trace):
        (body,) = openai_chat(request)
        *prompt, completion = body["messages"]
        rows.append({"prompt": prompt, "completion": [completion], "tools": json.dumps(body["tools"])})
    return rows


def _responses_output(step):
    from openai.types import responses

    turn = step.turn
    items = []
    if turn.thought:
        summary = [{"type": "summary_text", "text": turn.thought}]
        items.append(responses.ResponseReasoningItem(id="rs", type="reasoning", summary=summary))
    if turn.content:
        content = [responses.ResponseOutputText(type="output_text", text=turn.content, annotations=[])]
        fixed = {"id": "m", "type": "message", "role": "assistant", "status": "completed"}
        items.append(responses.ResponseOutputMessage(content=content, **fixed))
    for key, call in step.calls:
        given = {"call_id": key, "name": call.name, "arguments": json.dumps(call.arguments)}
        items.append(responses.ResponseFunctionToolCall(type="function_call", id=f"fc_{key}", **given))
    return [item.model_dump() for item in items]


def _responses_input(step):
    if step.turn.role == "user":
        return [{"role": "user", "content": [{"type": "input_text", "text": step.turn.content}]}]
    return [{"type": "function_call_output", "call_id": key, "output": text} for key, _, text in step.results]


def _responses_settings(trace):
    from openai.types.responses import FunctionTool

    tools = [FunctionTool(type="function", strict=False, **each).model_dump() for each in functions(trace)]
    return {"instructions": system_of(trace), "tools": tools}


def responses(trace):
    *history, last = steps(trace)
    items = []
    for step in history:
        items += _responses_output(step) if step.turn.role == "assistant" else []
        items += _responses_input(step)
    return [{**_responses_settings(trace), "input": items, "output": _responses_output(last)}]


def responses_chained(trace):
    """Each request sends only what is new, and names the response before it."""
    rows = []
    new = []
    for step in steps(trace):
        if step.turn.role == "assistant":
            previous = f"resp_{len(rows) - 1}" if rows else None
            request = {**_responses_settings(trace), "input": new, "previous_response_id": previous}
            response = {"id": f"resp_{len(rows)}", "object": "response", "output": _responses_output(step)}
            rows.append({"request": request, "response": response})
            new = []
        new += _responses_input(step)
    return rows[::-1]


def anthropic(trace):
    from anthropic import types

    messages = []
    for step in steps(trace):
        turn = step.turn
        if turn.role == "user":
            messages.append({"role": "user", "content": turn.content})
            continue
        blocks = [types.ThinkingBlock(type="thinking", thinking=turn.thought, signature="s")] if turn.thought else []
        blocks += [types.TextBlock(type="text", text=turn.content)] if turn.content else []
        blocks += [types.ToolUseBlock(type="tool_use", id=key, name=c.name, input=c.arguments) for key, c in step.calls]
        messages.append({"role": "assistant", "content": [block.model_dump() for block in blocks]})
        results = [
            types.ToolResultBlockParam(type="tool_result", tool_use_id=key, content=[{"type": "text", "text": text}])
            for key, _, text in step.results
        ]
        messages += [{"role": "user", "content": results}] if results else []
    tools = [types.ToolParam(name=t.name, description=t.description, input_schema=t.parameters) for t in trace.tools]
    system = [{"type": "text", "text": system_of(trace), "cache_control": {"type": "ephemeral"}}]
    return [{"system": system if system_of(trace) else None, "tools": tools, "messages": messages}]


def anthropic_pairs(trace):
    from anthropic.types import Message

    rows = []
    for request in requests_of(trace):
        (body,) = anthropic(request)
        usage = {"input_tokens": 1, "output_tokens": 1}
        reply = Message(
            id="m", model="m", type="message", stop_reason="end_turn", usage=usage, **body["messages"].pop()
        )
        rows.append({"request": json.dumps(body), "response": reply.model_dump_json()})
    return rows


@cache
def _converse():
    from botocore.session import Session

    return Session().get_service_model("bedrock-runtime").operation_model("Converse")


def bedrock(trace):
    from botocore.validate import validate_parameters

    messages = []
    for step in steps(trace):
        turn = step.turn
        blocks = [{"reasoningContent": {"reasoningText": {"text": turn.thought}}}] if turn.thought else []
        blocks += [{"text": turn.content}] if turn.content else []
        blocks += [{"toolUse": {"toolUseId": key, "name": c.name, "input": c.arguments}} for key, c in step.calls]
        messages.append({"role": turn.role, "content": blocks})
        results = [{"toolResult": {"toolUseId": key, "content": [{"text": text}]}} for key, _, text in step.results]
        messages += [{"role": "user", "content": results}] if results else []
    specs = [{"name": t.name, "description": t.description, "inputSchema": {"json": t.parameters}} for t in trace.tools]
    body = {"modelId": "m", "messages": messages, "toolConfig": {"tools": [{"toolSpec": spec} for spec in specs]}}
    if system_of(trace):
        body["system"] = [{"text": system_of(trace)}, {"cachePoint": {"type": "default"}}]
    validate_parameters(body, _converse().input_shape)
    return [body]


def bedrock_invocation_log(trace):
    rows = []
    for request in requests_of(trace):
        (body,) = bedrock(request)
        reply = {"output": {"message": body["messages"].pop()}, "stopReason": "end_turn"}
        rows.append({"operation": "Converse", "input": {"inputBodyJson": body}, "output": {"outputBodyJson": reply}})
    return rows


def gemini(trace):
    """The REST form. Calls have no ids there, so results come in order."""
    contents = []
    for step in steps(trace):
        turn = step.turn
        parts = [{"text": turn.thought, "thought": True}] if turn.thought else []
        parts += [{"text": turn.content}] if turn.content else []
        parts += [{"functionCall": {"name": call.name, "args": call.arguments}} for _, call in step.calls]
        contents.append({"role": "user" if turn.role == "user" else "model", "parts": parts})
        results = [{"functionResponse": {"name": name, "response": {"output": text}}} for _, name, text in step.results]
        contents += [{"role": "user", "parts": results[::-1]}] if results else []
    declared = [
        {"name": t.name, "description": t.description, "parametersJsonSchema": t.parameters} for t in trace.tools
    ]
    system = {"systemInstruction": {"parts": [{"text": system_of(trace)}]}} if system_of(trace) else {}
    return [{**system, "contents": contents, "tools": [{"functionDeclarations": declared}]}]


def gemini_sdk(trace):
    from google.genai import types

    rows = []
    for request in requests_of(trace):
        (body,) = gemini(request)
        *contents, reply = (types.Content.model_validate(each) for each in body.pop("contents"))
        config = types.GenerateContentConfig.model_validate(body)
        response = types.GenerateContentResponse(candidates=[types.Candidate(content=reply, finish_reason="STOP")])
        sent = {
            "contents": [each.model_dump(mode="json") for each in contents],
            "config": config.model_dump(mode="json"),
        }
        rows.append({"request": sent, "response": response.model_dump(mode="json")})
    return rows


def _langchain_messages(trace):
    from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

    messages = [SystemMessage(system_of(trace))] if system_of(trace) else []
    for step in steps(trace):
        turn = step.turn
        if turn.role == "user":
            messages.append(HumanMessage(turn.content))
            continue
        calls = [{"id": key, "name": call.name, "args": call.arguments} for key, call in step.calls]
        extras = {"reasoning_content": turn.thought, "refusal": None}
        messages.append(AIMessage(turn.content, tool_calls=calls, additional_kwargs=extras))
        messages += [ToolMessage(text, tool_call_id=key, name=name) for key, name, text in step.results]
    return messages


def langchain_dump(trace):
    return [{"messages": [each.model_dump() for each in _langchain_messages(trace)], "tools": functions(trace)}]


def langchain_history(trace):
    from langchain_core.messages import messages_to_dict

    return [{"messages": messages_to_dict(_langchain_messages(trace)), "tools": functions(trace)}]


def langsmith_runs(trace):
    from langchain_core.load import dumpd
    from langsmith.schemas import RunBase

    rows = []
    for number, request in enumerate(requests_of(trace)):
        *history, reply = map(dumpd, _langchain_messages(request))
        run = RunBase(
            id=f"00000000-0000-0000-0000-{number:012}",
            name="ChatOpenAI",
            run_type="llm",
            start_time="2031-04-09T00:00:00",
            inputs={"messages": [history]},
            outputs={"generations": [[{"text": "", "message": reply}]]},
            extra={"invocation_params": {"tools": [tool.to_json() for tool in trace.tools]}},
        )
        rows.append(run.model_dump(mode="json"))
    return rows


def _spans(trace):
    from opentelemetry.sdk.trace import TracerProvider

    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")
    for request in requests_of(trace):
        messages = []
        for step in steps(request):
            turn = step.turn
            parts = [{"type": "reasoning", "content": turn.thought}] if turn.thought else []
            parts += [{"type": "text", "content": turn.content}] if turn.content else []
            parts += [{"type": "tool_call", "id": k, "name": c.name, "arguments": c.arguments} for k, c in step.calls]
            messages.append({"role": turn.role, "parts": parts})
            for key, _, text in step.results:
                messages.append(
                    {"role": "tool", "parts": [{"type": "tool_call_response", "id": key, "response": text}]}
                )
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.output.messages": json.dumps([{**messages.pop(), "finish_reason": "stop"}]),
            "gen_ai.input.messages": json.dumps(messages),
            "gen_ai.tool.definitions": json.dumps([{"type": "function", **each} for each in functions(trace)]),
        }
        if system_of(trace):
            attributes["gen_ai.system_instructions"] = json.dumps([{"type": "text", "content": system_of(trace)}])
        with tracer.start_as_current_span("chat m", attributes=attributes) as span:
            pass
        yield span


def opentelemetry_console(trace):
    return [json.loads(span.to_json()) for span in _spans(trace)]


def opentelemetry_otlp(trace):
    from google.protobuf.json_format import MessageToDict
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

    return [MessageToDict(encode_spans(list(_spans(trace))))]


def ms_swift(trace):
    messages = []
    for turn in trace.turns:
        words = f"<think>{turn.thought}</think>{turn.content}" if turn.thought else turn.content
        if words or not turn.calls:
            messages.append({"role": "tool_response" if turn.role == "tool" else turn.role, "content": words})
        messages += [{"role": "tool_call", "content": json.dumps(call.to_json())} for call in turn.calls]
    return [{"tools": json.dumps([tool.to_json() for tool in trace.tools]), "messages": messages}]


def llama_factory(trace):
    messages = []
    for turn in trace.turns:
        parts = [{"type": "reasoning", "value": turn.thought}] if turn.thought else []
        parts += [{"type": "text", "value": turn.content}] if turn.content else []
        parts += [{"type": "tool_call", "value": json.dumps(call.to_json())} for call in turn.calls]
        messages.append({"role": turn.role, "content": parts, "loss_weight": float(turn.role == "assistant")})
    return [{"tools": json.dumps(functions(trace)), "messages": messages}]


WRITERS = [
    openai_chat,
    openai_pairs,
    prompt_completion,
    responses,
    responses_chained,
    anthropic,
    anthropic_pairs,
    bedrock,
    bedrock_invocation_log,
    gemini,
    gemini_sdk,
    langchain_dump,
    langchain_history,
    langsmith_runs,
    opentelemetry_console,
    opentelemetry_otlp,
    ms_swift,
    llama_factory,
]
