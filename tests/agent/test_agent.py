import io
from pathlib import Path

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from tests import standins, tiny
from tooltune import ChatTooltune, create_agent, read_traces
from tooltune.agent.messages import to_turns
from tooltune.tools.calculator import add, multiply


class Scripted(GenericFakeChatModel):
    seen: list = []

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *arguments, **options):
        self.seen.append(messages)
        return super()._generate(messages, *arguments, **options)


def scripted(*replies):
    made = [
        AIMessage("", tool_calls=[{"name": each[0], "args": each[1], "id": str(n)}])
        if isinstance(each, tuple)
        else each
        for n, each in enumerate(replies)
    ]
    return Scripted(messages=iter(made), seen=[])


def run(agent, text="Go", thread=None):
    return agent.invoke({"messages": [("user", text)]}, thread and {"configurable": {"thread_id": thread}})["messages"]


@tool
def divide(a: int, b: int) -> float:
    """Divide."""
    return a / b


def test_a_local_adapter_loops_until_it_answers(tuned):
    agent = create_agent(tuned, [add, multiply])
    assert {"llm", "action"} <= set(agent.get_graph().nodes)
    assert [message.text for message in run(agent, "What is 2 + 3?")] == ["What is 2 + 3?", "", "5", "It is 5."]


def test_the_chat_model_binds_tools(tuned):
    model = ChatTooltune(model=tuned, no_tool_reply="No.").bind_tools([tiny.WEATHER.to_json()])
    both, neither = model.batch(["Oslo and Rome?", "Sing a song."])
    assert [call["args"]["city"] for call in both.tool_calls] == ["Oslo", "Rome"] and neither.text == "No."


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (("subtract", {}), "no tool subtract"),
        (("add", {"a": "x", "b": 1}), "a: Input should be a valid integer"),
        (("add", {"a": 1, "b": 1, "c": 1}), "no argument c"),
        (("divide", {"a": 1, "b": 0}), "ZeroDivisionError"),
        (AIMessage("", invalid_tool_calls=[{"name": "add", "args": "{", "id": "x", "error": None}]), "not valid JSON"),
        (AIMessage("[{", response_metadata={"finish_reason": "malformed"}), "required format"),
    ],
)
def test_a_mistake_goes_back_to_the_model_and_is_no_target(mistake, said):
    messages = run(create_agent(scripted(mistake, ("add", {"a": 1, "b": 1}), "2"), [add, divide]))
    assert said in messages[2].text and [message.text for message in messages[-2:]] == ["2", "2"]
    assert [turn.weight for turn in to_turns(messages) if turn.role == "assistant"] == [0, 1, 1]


def test_the_step_limit_and_threads():
    model = scripted(*[("add", {"a": 1, "b": 1})] * 14, "again", "other")
    agent = create_agent(model, [add], max_steps=14, checkpointer=InMemorySaver())
    assert "Stopped after 14 steps" in run(agent, thread="a")[-1].text
    assert len(run(agent, thread="a")) == 32 and len(run(agent, thread="b")) == 2


def test_the_system_prompt_and_examples_reach_the_model_but_not_the_state(lessons):
    model = scripted("ok")
    messages = run(
        create_agent(model, [add], system="Be brief.", examples=lessons, shots=1, similar=True), "A song, please"
    )
    assert [message.text for message in model.seen[0]] == ["Be brief.", "Sing a song.", "", "A song, please"] and len(
        messages
    ) == 2


def test_chat_shows_each_call_and_saves_a_trace_to_train_on(cli, tuned, monkeypatch):
    Path("mine.py").write_text(
        'from os.path import join\n\ndef weather(city: str):\n    """Does weather."""\n    return "sun"\n'
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("Weather in Łódź 港?\n"))
    out = cli("chat", tuned, "--tools", "mine.py", "--save", "chat.jsonl").out
    assert out.splitlines() == ['  call: weather({"city": "Łódź 港"})', "  result: sun", "Sun in Łódź 港."]
    (saved,), _ = read_traces("chat.jsonl")
    assert saved["messages"] == tiny.LESSONS[1].to_json()["messages"]


def test_chat_on_an_endpoint(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nBye\n"))

    def answer(body, _):
        return standins.completion("Hi") if len(body["messages"]) == 1 else standins.refusal("no")

    with standins.chat_endpoint(answer) as url:
        result = cli("chat", "any", "--endpoint", url, "--tools", "calculator", "--save", "chat.jsonl", code=2)
    assert result.out == "Hi\n" and "Check the address" in result.err and len(tiny.read("chat.jsonl")) == 1


def test_an_example_that_ends_on_a_call_is_taken_by_an_endpoint(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    examples = ["--examples", tiny.write("examples.jsonl", tiny.LESSONS[2:3]), "--shots", "1"]
    with standins.chat_endpoint(lambda body, _: standins.completion(f"{len(body['messages'])} messages")) as url:
        assert cli("chat", "any", "--endpoint", url, "--tools", "calculator", *examples).out == "5 messages\n"
