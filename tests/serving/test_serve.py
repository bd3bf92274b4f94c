import asyncio
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import agents
import httpx
import openai
import pytest
from fastapi.testclient import TestClient
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests import tiny
from tests.tiny import AWKWARD, CALCULATOR, NOTE, WEATHER
from tooltune import create_agent
from tooltune.inference.worker import Done
from tooltune.serving.app import Settings, create_app
from tooltune.tools.calculator import add, multiply
from tooltune.trace import Reply

KEY = "test-key"


@pytest.fixture(scope="module")
def url(tuned):
    words = tiny.command("serve", tuned, "--port", 0, "--max-request-bytes", 20_000, "--no-tool-reply", "No tool.")
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, text=True, env=os.environ | {"TOOLTUNE_API_KEY": KEY}
    ) as server:
        try:
            address = server.stdout.readline().split()[-1]
            assert address.startswith("http://127.0.0.1:")
            yield address
        finally:
            server.kill()


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)


def ask(client, messages, tools, stream=False, **options):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    options |= {"model": "tuned", "messages": messages, "tools": [each.to_json() for each in tools]}
    if not stream:
        return client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
        return events.get_final_completion()


def made(completion):
    return [
        (call.function.name, json.loads(call.function.arguments))
        for call in completion.choices[0].message.tool_calls or ()
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_completes_a_tool_loop(client, stream):
    messages = [{"role": "user", "content": "Weather in Łódź 港?"}]
    first = ask(client, messages, [WEATHER], stream)
    (call,) = first.choices[0].message.tool_calls
    assert call.function.arguments == '{"city": "Łódź 港"}' and first.choices[0].finish_reason == "tool_calls"
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "sun"}]
    second = ask(client, messages, [WEATHER], stream)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Sun in Łódź 港.", "stop")
    assert (
        second.usage.total_tokens
        == second.usage.prompt_tokens + second.usage.completion_tokens
        > first.usage.total_tokens
    )


@pytest.mark.parametrize("stream", [False, True])
def test_langchain_completes_a_tool_loop(url, stream):
    model = ChatOpenAI(model="tuned", base_url=url, api_key=KEY, streaming=stream)
    assert model.bind_tools([add, multiply]).invoke("What is 2 + 3?").tool_calls[0]["args"] == {"a": 2, "b": 3}
    messages = create_agent(model, [add, multiply]).invoke({"messages": [("user", "What is 2 + 3?")]})["messages"]
    assert [message.text for message in messages[2:]] == ["5", "It is 5."]


@pytest.mark.parametrize("stream", [False, True])
def test_a_quoted_closing_tag_parallel_calls_and_no_tool_all_arrive(client, stream):
    assert made(ask(client, "Note this.", [NOTE], stream)) == [("save_note", {"text": AWKWARD})]
    assert len(made(ask(client, "Oslo and Rome?", [WEATHER], stream))) == 2
    assert len(made(ask(client, "Oslo and Rome?", [WEATHER], stream, parallel_tool_calls=False))) == 1
    assert ask(client, "Sing a song.", [WEATHER], stream).choices[0].message.content == "No tool."


def test_words_arrive_in_pieces_and_end_at_a_stop(client):
    row = tiny.LESSONS[1].to_json()
    options = {"model": "m", "messages": row["messages"][:3], "tools": row["tools"], "stream": True}
    pieces = [chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**options)]
    assert "".join(pieces) == "Sun in Łódź 港." and sum(map(bool, pieces)) > 3
    assert (
        "".join(
            chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**options, stop=" in ")
        )
        == "Sun"
    )


def test_tool_choice(client):
    flag = tiny.tool("flag", on="boolean")
    assert made(ask(client, "Sing a song.", [flag], tool_choice="required", parallel_tool_calls=False))[0][0] == "flag"
    named = {"type": "function", "function": {"name": "flag"}}
    assert [name for name, _ in made(ask(client, "What is 2 + 3?", [*CALCULATOR, flag], tool_choice=named))] == ["flag"]
    assert made(ask(client, "What is 2 + 3?", CALCULATOR, tool_choice="none", max_tokens=40)) == []


def test_a_reply_cut_by_the_limit_holds_no_half_call(client):
    completion = ask(client, "Note this.", [NOTE], max_tokens=9)
    assert (completion.choices[0].finish_reason, made(completion), completion.usage.completion_tokens) == (
        "length",
        [],
        9,
    )


def test_sampling_is_seeded(client):
    texts = [
        ask(client, "Hm", [NOTE], tool_choice="none", temperature=2, top_p=0.99, seed=seed % 4, max_tokens=40)
        for seed in range(8)
    ]
    found = [(each.choices[0].message.content, each.usage.completion_tokens) for each in texts]
    assert found[:4] == found[4:] and len(set(found)) > 1


def test_concurrent_clients_each_get_their_own_reply(client):
    lessons = tiny.LESSONS * 4
    with ThreadPoolExecutor(len(lessons)) as pool:
        found = pool.map(
            lambda n: made(ask(client, lessons[n].query, lessons[n].tools, stream=n % 2)), range(len(lessons))
        )
    assert list(found) == [[(call.name, call.arguments) for call in each.turns[1].calls] for each in lessons]


def test_allowed_tools_narrow_the_choice_and_leave_the_prompt(client):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "flag"}}]}
    tools = [*CALCULATOR, tiny.tool("flag", on="boolean")]
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    narrowed = ask(client, "What is 2 + 3?", tools, tool_choice=choice, parallel_tool_calls=False)
    assert [name for name, _ in made(narrowed)] == ["flag"]
    assert narrowed.usage.prompt_tokens == ask(client, "What is 2 + 3?", tools, max_tokens=1).usage.prompt_tokens


def test_an_mcp_schema_is_held_to_and_what_cannot_be_enforced_is_let_be(client):
    properties = {
        "on": {"enum": ["yes"]},
        "code": {"type": "string", "pattern": "^(?=.*[0-9]).+$", "maxLength": 2},
        "count": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    }
    tool = {"name": "flag", "inputSchema": {"type": "object", "properties": properties, "required": ["on"]}}
    options = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    ((_, arguments),) = made(client.chat.completions.create(model="m", messages=HELLO, **options))
    assert arguments["on"] == "yes"


class Sky(BaseModel):
    sky: Literal["sun", "rain"]
    warm: bool


@pytest.mark.parametrize("stream", [False, True])
def test_with_a_response_format_calls_stay_calls_and_the_answer_is_json(client, stream):
    wanted = {"type": "json_schema", "json_schema": {"name": "sky", "schema": Sky.model_json_schema()}}
    messages = tiny.LESSONS[1].to_json()["messages"]
    assert made(ask(client, messages[:1], [WEATHER], stream, response_format=wanted))[0][0] == "weather"
    for history, tools in ((messages[:3], [WEATHER]), (messages[:1], [])):
        (choice,) = ask(client, history, tools, stream, response_format=wanted).choices
        assert Sky.model_validate_json(choice.message.content) and choice.finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk_completes_a_tool_loop_through_responses(url, stream):
    @agents.function_tool
    def weather(city: str) -> str:
        """Does weather."""
        return "sun"

    async def run():
        provider = agents.OpenAIProvider(openai_client=openai.AsyncOpenAI(base_url=url, api_key=KEY))
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
        agent = agents.Agent(name="forecaster", model="tuned", tools=[weather])
        assert isinstance(provider.get_model("tuned"), agents.OpenAIResponsesModel)
        if not stream:
            return await agents.Runner.run(agent, "Weather in Łódź 港?", run_config=config)
        result = agents.Runner.run_streamed(agent, "Weather in Łódź 港?", run_config=config)
        assert [event async for event in result.stream_events()]
        return result

    result = asyncio.run(run())
    assert [item.type for item in result.new_items] == [
        "tool_call_item",
        "tool_call_output_item",
        "message_output_item",
    ]
    assert result.final_output == "Sun in Łódź 港."


@pytest.mark.parametrize(("lesson", "kinds"), [(2, ["function_call"] * 2), (3, ["message"])])
def test_responses_and_their_events_fit_the_sdks_types(client, lesson, kinds):
    tools = [{"type": "function", "strict": False, **WEATHER.to_json()["function"]}]
    options = {"model": "m", "input": tiny.LESSONS[lesson].query, "tools": tools}
    whole = Response.model_validate_json(client.responses.with_raw_response.create(**options).text)
    with client.responses.with_streaming_response.create(**options, stream=True) as stream:
        lines = [line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: ")]
    events = [TypeAdapter(ResponseStreamEvent).validate_json(line) for line in lines]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [item.type for item in whole.output] == [item.type for item in events[-1].response.output] == kinds


def test_a_response_can_be_json_or_cut_off_but_is_never_stored(client):
    assert isinstance(client.responses.parse(model="m", input="Hello", text_format=Sky).output_parsed, Sky)
    cut = client.responses.create(model="m", input="Hello", max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        client.responses.create(model="m", input="Hello", previous_response_id=cut.id)


BROKEN = {"type": "object", "properties": 3}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("{", 400),
        ({"messages": []}, 400),
        ({"messages": [{"role": "pilot"}]}, 400),
        ({"messages": HELLO, "n": 2}, 400),
        ({"messages": HELLO, "response_format": {"type": "json_schema"}}, 400),
        ({"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": BROKEN}}}, 400),
        ({"messages": HELLO, "tool_choice": "required"}, 400),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, 400),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400),
        ({"messages": [{"role": "user", "content": "~" * 5000}], "stream": True}, 400),
        ({"messages": [{"role": "user", "content": "a" * 30_000}]}, 413),
    ],
    ids=range(11),
)
def test_errors_have_openais_shape(url, body, status):
    content = body if isinstance(body, str) else json.dumps(body)
    response = httpx.post(f"{url}/chat/completions", content=content, headers={"authorization": f"Bearer {KEY}"})
    assert response.status_code == status and set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_the_key_is_required(client):
    assert [each.id for each in client.models.list()] == ["tuned"]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_a_full_queue_answers_429_and_recovers():
    class Held:
        tickets, arrived = [], threading.Semaphore(0)

        def submit(self, ticket):
            self.tickets.append(ticket)
            self.arrived.release()

    with TestClient(create_app(Held(), Settings("m", max_queue=1))) as http, ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            waiting = pool.submit(http.post, "/v1/chat/completions", json={"messages": HELLO})
            assert Held.arrived.acquire(timeout=20)
            assert http.post("/v1/chat/completions", json={"messages": HELLO}).status_code == 429
            Held.tickets.pop().emit(Done(Reply("", (), "Hi"), 1, 1))
            assert waiting.result().json()["choices"][0]["message"]["content"] == "Hi"
