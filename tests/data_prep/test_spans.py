"""Tracing tools' exports give the model's calls, and nothing that stands around them."""

import json
from random import Random

import pytest

from tests.data_prep.depot import (
    ANSWERS,
    ARGUMENTS,
    ASKS,
    CALLS,
    FUNCTIONS,
    QUESTION,
    RESULT,
    RETURNS,
    STEPS,
    TOOLS,
    TURNS,
    WORDS,
    call,
    chat,
    completion,
    says,
    targets,
)
from tooltune.data_prep.readers.settings import settings_in
from tooltune.trace import Call, Turn


def observation(key, given, output, kind="GENERATION", parent=None, **keys):
    sides = {"input": given, "output": output}
    return {"id": key, "traceId": "t", "type": kind, "parentObservationId": parent, **sides, **keys}


def span(key, attributes, parent=None, **keys):
    return {"name": "chat", "trace_id": "t", "span_id": key, "parent_id": parent, "attributes": attributes, **keys}


def parts(message):
    if message["role"] == "tool":
        listed = [{"type": "tool_call_response", "id": message["tool_call_id"], "response": message["content"]}]
    else:
        listed = [{"type": "tool_call", "id": each["id"], **each["function"]} for each in message.get("tool_calls", ())]
    return {"role": message["role"], "parts": listed or [{"type": "text", "content": message["content"]}]}


def gen_ai(messages, reply):
    sides = {"gen_ai.input.messages": list(map(parts, messages)), "gen_ai.output.messages": [parts(reply)]}
    texts = {key: json.dumps(value) for key, value in (sides | {"gen_ai.tool.definitions": TOOLS}).items()}
    return {"gen_ai.operation.name": "chat", **texts}


def flat(value, above):
    if not isinstance(value, dict | list):
        return {} if value is None else {above: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in pairs for name, leaf in flat(item, f"{above}.{key}").items()}


def nested_openinference(messages, reply):
    def wrapped(message):
        return {"message": message | {"tool_calls": [{"tool_call": each} for each in message.get("tool_calls", ())]}}

    tools = [{"tool": {"json_schema": json.dumps(tool)}} for tool in TOOLS]
    return {"input_messages": list(map(wrapped, messages)), "output_messages": [wrapped(reply)], "tools": tools}


def openinference(messages, reply):
    return {"openinference.span.kind": "LLM", **flat(nested_openinference(messages, reply), "llm")}


def openllmetry(messages, reply):
    functions = [each | {"parameters": json.dumps(each["parameters"])} for each in FUNCTIONS]
    return (
        flat(messages, "gen_ai.prompt") | flat([reply], "gen_ai.completion") | flat(functions, "llm.request.functions")
    )


def events(messages, reply):
    asked = [(f"gen_ai.{message['role']}.message", message) for message in messages]
    return [*asked, ("gen_ai.choice", {"index": 0, "message": reply})]


def typed(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": key, "value": typed(item)} for key, item in value.items()]}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(typed, value))}}
    return {} if value is None else {"intValue" if isinstance(value, int) else "stringValue": str(value)}


def otlp(key, attributes):
    listed = [{"traceId": "t", "spanId": key, "attributes": typed(attributes)["kvlistValue"]["values"]}]
    return {"resourceSpans": [{"scopeSpans": [{"spans": listed}]}]}


def otlp_with_logs(key, messages, reply):
    records = [
        {"traceId": "t", "spanId": key, "eventName": name, "body": typed(body), "timeUnixNano": str(time)}
        for time, (name, body) in enumerate(events(messages, reply))
    ]
    batches = [{"resourceLogs": [{"scopeLogs": [{"logRecords": each}]}]} for each in (records[1:], records[:1])]
    return [otlp(key, {"gen_ai.operation.name": "chat", "gen_ai.tool.definitions": json.dumps(TOOLS)}), *batches]


def jaeger(key, messages, reply):
    def pairs(values):
        return [{"key": name, "type": "string", "value": value} for name, value in values.items()]

    attributes = gen_ai(messages, reply)
    event = {"event": "gen_ai.client.inference.operation.details"}
    event["gen_ai.input.messages"] = attributes.pop("gen_ai.input.messages")
    listed = [{"traceID": "t", "spanID": key, "tags": pairs(attributes), "logs": [{"fields": pairs(event)}]}]
    return [{"data": [{"traceID": "t", "spans": listed, "processes": {}}]}]


def mlflow(key, messages, reply):
    values = {"spanType": "CHAT_MODEL", "spanInputs": chat(*messages), "spanOutputs": completion(reply)}
    listed = [{"span_id": key, "attributes": {f"mlflow.{name}": json.dumps(each) for name, each in values.items()}}]
    return [{"info": {"trace_id": "t"}, "data": {"spans": listed}}]


def vercel(messages, reply):
    made = [{"toolCallId": "c1", "toolName": "count", "input": json.dumps(ARGUMENTS)}] if reply is CALLS else []
    return {
        "ai.operationId": "ai.generateText.doGenerate",
        "ai.prompt.messages": json.dumps(messages),
        "ai.prompt.tools": list(map(json.dumps, FUNCTIONS)),
        "ai.prompt.toolChoice": '{"type":"auto"}',
    } | ({"ai.response.toolCalls": json.dumps(made)} if made else {"ai.response.text": reply["content"]})


def responses(key, messages, reply):
    item = {"type": "function_call", "call_id": "c1", **call()["function"]}
    given = [ASKS, item, {"type": "function_call_output", "call_id": "c1", "output": RESULT}][: len(messages)]
    body = {"id": key, "object": "response", "tools": FUNCTIONS, "output": [item if reply is CALLS else reply]}
    return [observation(key, json.dumps(given), json.dumps(body))]


def langchain_js(key, messages, reply):
    named = [{"role": "count", "content": RESULT, "additional_kwargs": {}} if m is RETURNS else m for m in messages]
    return [observation(key, named + [{"role": "tool", "content": tool} for tool in TOOLS], reply)]


def gemini(key, messages, reply):
    made = {"role": "model", "parts": [{"function_call": {"name": "count", "args": ARGUMENTS}}]}
    result = {"role": "user", "parts": [{"function_response": {"name": "count", "response": json.loads(RESULT)}}]}
    contents = [{"role": "user", "parts": [{"text": QUESTION}]}, made, result][: len(messages)]
    request = {"model": "m", "config": {"tools": [{"function_declarations": FUNCTIONS}]}, "contents": contents}
    said = made if reply is CALLS else {"role": "model", "parts": [{"text": WORDS}]}
    return [observation(key, json.dumps(request), json.dumps({"content": said, "finish_reason": "STOP"}))]


def pydantic_events(key, messages, reply):
    noted = [message | {"gen_ai.system": "openai", "event.name": "gen_ai.user.message"} for message in messages]
    tools = [
        {"name": each["name"], "description": each["description"], "parameters_json_schema": each["parameters"]}
        for each in FUNCTIONS
    ]
    metadata = {"attributes": {"model_request_parameters": json.dumps({"function_tools": tools})}}
    choice = {"index": 0, "message": reply, "event.name": "gen_ai.choice"}
    return [observation(key, json.dumps(noted), json.dumps(choice), metadata=json.dumps(metadata))]


# Each writes the rows of one model call.
WRITERS = {
    "langfuse": lambda key, m, r: [observation(key, json.dumps(chat(*m)), json.dumps(r))],
    "langfuse, tools in metadata": lambda key, m, r: [observation(key, m, r, metadata={"tools": TOOLS})],
    "langfuse, a whole trace": lambda key, m, r: [
        {"trace": {"observations": [observation(key, None, None)]}, "observations": [observation(key, chat(*m), r)]}
    ],
    "langfuse, messages as printed objects": lambda key, m, r: [
        observation(key, {"messages": ["role='user'"]}, completion(r), metadata={"attributes": openinference(m, r)})
    ],
    "langfuse, responses": responses,
    "langfuse, langchain": langchain_js,
    "langfuse, gemini": gemini,
    "langfuse, pydantic ai": pydantic_events,
    "gen_ai": lambda key, m, r: [span(key, gen_ai(m, r))],
    "gen_ai, indexed": lambda key, m, r: [span(key, openllmetry(m, r))],
    "gen_ai, events": lambda key, m, r: [
        span(
            key,
            {"gen_ai.tool.definitions": TOOLS},
            events=[{"name": n, "attributes": {"gen_ai.event.content": json.dumps(b)}} for n, b in events(m, r)],
        )
    ],
    "otlp": lambda key, m, r: [otlp(key, gen_ai(m, r))],
    "otlp, log records": otlp_with_logs,
    "jaeger": jaeger,
    "openinference": lambda key, m, r: [span(key, openinference(m, r))],
    "phoenix, nested": lambda key, m, r: [span(key, {"llm": nested_openinference(m, r)}, span_kind="LLM")],
    "phoenix, a table": lambda key, m, r: [
        {"context.span_id": key, "context.trace_id": "t", "span_kind": "LLM"}
        | {f"attributes.llm.{name}": each for name, each in nested_openinference(m, r).items()}
    ],
    "mlflow": mlflow,
    "vercel": lambda key, m, r: [span(key, vercel(m, r))],
    "litellm": lambda key, m, r: [
        {
            "id": key,
            "call_type": "acompletion",
            "messages": m,
            "response": completion(r),
            "model_parameters": {"tools": TOOLS},
        }
    ],
}


def rows_of(name):
    return [row for number, step in enumerate(STEPS) for row in WRITERS[name](f"s{number}", *step)]


@pytest.mark.parametrize("name", WRITERS)
def test_each_export_gives_one_trace_with_its_tools(read, name):
    (found,), _ = read(*rows_of(name))
    assert found.turns == TURNS and [tool.to_json() for tool in found.tools] == TOOLS


def wrappers(rng, inside):
    """Spans that show the question and the last answer, or a router's word, under any kind."""
    key = f"w{rng.getrandbits(32)}"
    kind = rng.choice(["SPAN", "AGENT", "CHAIN", "GENERATION"])
    if rng.random() < 0.3:
        return observation(key, {"messages": [ASKS, CALLS]}, "continue", "SPAN", rng.choice([None, *inside]))
    if rng.random() < 0.5:
        return observation(key, chat(ASKS), ANSWERS, kind)
    return span(key, gen_ai([ASKS], ANSWERS) | {"gen_ai.operation.name": rng.choice(["invoke_agent", "chat"])})


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "litellm"])
def test_wrapper_spans_order_and_repeats_never_change_the_targets(read, name):
    expected = targets(read(*rows_of(name))[0])
    assert len(expected) == 2
    rng = Random(name)
    for _ in range(15):
        rows = json.loads(json.dumps(rows_of(name)))
        for _ in range(rng.randint(0, 3)):
            wrapper = wrappers(rng, ["s0", "s1"])
            for row in rows:
                link = next((key for key in ("parentObservationId", "parent_id") if key in row), None)
                if link and not row[link] and wrapper.get("output") != "continue" and rng.random() < 0.7:
                    row[link] = wrapper.get("id") or wrapper["span_id"]
            rows.append(wrapper)
        rows += rng.choices(rows, k=rng.randint(0, 3))
        rng.shuffle(rows)
        assert targets(read(*rows)[0]) == expected, rows


def test_a_router_and_a_row_for_a_whole_run_are_no_model_calls(read):
    router = observation("r", {"messages": [ASKS, CALLS]}, "__end__", "SPAN")
    untyped = {"input": {"messages": [ASKS, CALLS]}, "output": "continue"}
    run = {"id": "t", "htmlPath": "/traces/t", "input": chat(ASKS), "output": ANSWERS}
    assert read(router, untyped, run, listed=True)[1]["dropped"] == {"not_a_model_call": 3}


def test_the_outer_of_two_instrumentations_counts_if_the_inner_has_only_a_transcript(read):
    outer = observation("a", chat(ASKS), completion(CALLS))
    (found,), _ = read(outer, observation("b", f"user: {QUESTION}", "None", parent="a"))
    assert found.turns == TURNS[:2]


def test_a_call_is_kept_though_its_tool_asks_a_model_too(read):
    inner = observation("c", [{"role": "user", "content": "Say hi."}], says("Hi."), parent="b")
    traces, _ = read(observation("a", chat(ASKS), CALLS), observation("b", {}, "", "TOOL", "a"), inner)
    assert sorted(len(each.tools) for each in traces) == [0, 2]


def test_tools_and_instructions_come_from_the_agents_span_but_not_to_a_bystander(read):
    settings = {"gen_ai.tool.definitions": json.dumps(TOOLS), "gen_ai.system_instructions": "Be brief."}
    agent = observation("a", [ASKS], None, "AGENT", metadata={"attributes": settings})
    title = observation("x", [{"role": "user", "content": "Write a title."}], says("Rivets"), parent="a")
    steps = [observation(f"s{number}", *step, parent="a") for number, step in enumerate(STEPS)]
    (found, other), _ = read(agent, *steps, title)
    assert found.turns == (Turn("system", "Be brief."), *TURNS) and len(found.tools) == 2
    assert not other.tools and not other.system


def test_instructions_that_stand_only_in_the_response_are_the_system_prompt(read):
    rows = [
        row | {"output": json.loads(row["output"]) | {"instructions": "Be brief."}}
        for row in rows_of("langfuse, responses")
    ]
    plain = [{"input": json.loads(row["input"]), "output": row["output"]} for row in rows]
    for each in (rows, plain):
        assert read(*each)[0][0].turns == (Turn("system", "Be brief."), *TURNS)


@pytest.mark.parametrize("sent", [[RETURNS], [ASKS, says(""), RETURNS]], ids=["only what is new", "without its calls"])
def test_a_request_that_lacks_the_call_goes_on_from_the_reply_that_made_it(read, sent):
    (found,), _ = read(
        observation("b", sent, ANSWERS, startTime="2"), observation("a", chat(ASKS), CALLS, startTime="1")
    )
    assert found.turns == TURNS


def test_a_reply_that_is_logged_block_by_block_without_requests_is_put_together(read):
    def piece(time, given, block):
        return observation(f"s{time}", given, says([block]), parent="a", startTime=f"{time}")

    use = {"type": "tool_use", "id": "c1", "name": "count", "input": ARGUMENTS}
    result = {"content": [{"type": "text", "text": RESULT}]}
    rows = [
        observation("a", {"prompt": QUESTION, "system": "Be brief."}, ANSWERS, "SPAN"),
        piece(1, ASKS, {"type": "text", "text": "Wait."}),
        piece(2, {"content": "role"}, use),
        observation("r", {"input": ARGUMENTS}, result, "TOOL", "a", name="count", startTime="3"),
        piece(4, {"content": "role"}, {"type": "text", "text": WORDS}),
    ]
    (found,), _ = read(*rows, listed=True)
    assert found.turns == (
        Turn("system", "Be brief."),
        TURNS[0],
        Turn("assistant", "Wait.", TURNS[1].calls),
        *TURNS[2:],
    )


def test_parallel_calls_that_are_sent_back_one_by_one_as_text_are_trained_as_they_were_made(read):
    made = [call(name, f"call_{name}X7f3Kq9Zp2Lm4Vb8") for name in ("count", "price")]
    texts = [json.dumps([each]) for each in made]
    history = [{"role": "tool", "content": text} for text in (texts[0], RESULT, texts[1], "3")]
    rows = [observation("a", [ASKS], list(map(says, texts))), observation("b", [ASKS, *history], [ANSWERS])]
    traces, _ = read(*rows, listed=True)
    trained = [each.turns[place] for each in traces for place in each.targets]
    assert trained == [TURNS[3], Turn("assistant", calls=(Call("count", ARGUMENTS), Call("price", ARGUMENTS)))]


@pytest.mark.parametrize(
    ("row", "reason", "said"),
    [
        (span("a", {"gen_ai.operation.name": "chat"}), "no_content", "no messages"),
        (observation("a", f"system: Hi\nuser: {QUESTION}", WORDS), "no_content", "as one text"),
        (observation("a", chat(ASKS), json.dumps(CALLS)[:-9]), "no_content", "cut short"),
        (observation("a", chat(ASKS), ANSWERS, level="ERROR"), "no_response", "failed"),
        (observation("a", [ASKS], CALLS), "no_tool_list", "no definitions"),
        (
            span("a", gen_ai([ASKS], ANSWERS) | {"gen_ai.response.finish_reasons": ["tool_calls"]}),
            "lost_call",
            "no call",
        ),
        (
            span("a", gen_ai([ASKS], ANSWERS) | {"gen_ai.response.finish_reasons": ["length"]}),
            "cut_off_reply",
            "length",
        ),
        (
            span("a", vercel([ASKS], CALLS) | {"ai.prompt.toolChoice": '{"type":"required"}'}),
            "forced_choice",
            "required",
        ),
    ],
)
def test_a_model_call_that_cannot_be_used_is_refused_for_its_true_reason(read, row, reason, said):
    _, report = read(row)
    assert report["dropped"] == {reason: 1} and said in report["examples"][reason]


def rounds():
    """Two rounds of calls and an answer, as the messages of the last request and its reply."""
    again = says(None, tool_calls=[call(key="second", item="nut")])
    return [ASKS, CALLS, RETURNS, again, {"role": "tool", "tool_call_id": "second", "content": "7"}, ANSWERS]


def without(attributes, *starts):
    return {key: value for key, value in attributes.items() if not key.startswith(starts)}


def test_calls_that_leave_gaps_in_a_history_come_from_the_replies_that_made_them(read):
    said = rounds()
    lost = ("llm.input_messages.1.", "llm.input_messages.3.")
    spans = [span(str(n), without(openinference(said[:n], said[n]), *lost), start_time=str(n)) for n in (1, 3, 5)]
    (found,), _ = read(*spans)
    assert [turn.role for turn in found.turns] == [each["role"] for each in said] and found.targets == [1, 3, 5]


@pytest.mark.parametrize("lost", ["llm.input_messages.0.", "llm.input_messages.2.", "llm.output_messages.0."])
def test_a_span_that_a_limit_on_attributes_has_cut_is_dropped(read, lost):
    attributes = openinference([ASKS, says("Which?"), ASKS | {"content": "M8"}, says("Sure?"), ASKS], says("Well,"))
    attributes |= {"llm.output_messages.1.message.role": "assistant", "llm.output_messages.1.message.content": "no."}
    _, report = read(span("whole", openinference([ASKS], CALLS)), span("cut", without(attributes, lost)))
    assert report["dropped"] == {"missing_history": 1}


def test_a_step_is_not_trained_again_where_a_client_has_trimmed_the_history_before_it(read):
    said = rounds()
    requests = [(said[:1], said[1]), (said[:3], said[3]), ([ASKS, *said[3:5]], said[5])]
    _, report = read(*(span(str(n), gen_ai(*each), start_time=str(n)) for n, each in enumerate(requests)))
    assert (report["traces"], report["steps"]) == (2, 3)


def test_pydantic_ais_ban_on_words_is_a_forced_call():
    assert settings_in({"allow_text_output": False}) == {"tool_choice": "required"}
    assert settings_in({"allow_text_output": True}) == {}
