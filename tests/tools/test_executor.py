"""Tasks against real tools: a Python file, and an MCP server over standard input and output and over HTTP."""

import json
import logging
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import psutil
import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

import tooltune
from tests import shop, standins, tiny
from tests.shop import BUY, Scripted, call, say
from tooltune.data_prep.tool_lists import executor_for, open_tools
from tooltune.envs.rollout import rollout
from tooltune.envs.task_sets import own_tasks
from tooltune.envs.toolbox import ToolAccess
from tooltune.errors import UsageError
from tooltune.tools.executor import Session
from tooltune.trace import Call


@pytest.fixture
def folder(tmp_path):
    return shop.write_files(tmp_path)


@contextmanager
def http_server(folder):
    port = tiny.free_port()
    command = [sys.executable, folder / "shop_server.py", str(port)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            for each in still_running(folder):
                each.kill()
            process.kill()


def still_running(folder):
    """Of the processes in which the shop's tools ran, and those that they started."""
    file = folder / "pids"
    found = []
    for pid in set(file.read_text().split()) if file.exists() else ():
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


def good_model(body, _headers):
    *_, before, last = [{}, *body["messages"]]
    last_call = before["tool_calls"][0]["function"]["name"] if last["role"] == "tool" else None
    reply = shop.right_reply(last["content"], last_call)
    made = [{"function": {"name": each.name, "arguments": json.dumps(each.arguments)}} for each in reply.calls]
    return standins.completion(reply.content, tool_calls=made)


def score(cli, folder, tools, tasks, *more):
    tiny.write(folder / "tasks.jsonl", tasks)
    with standins.chat_endpoint(good_model) as url:
        settings = [f"eval.endpoint.url={url}", "target=native", "eval.tasks=tasks.jsonl", f"eval.tools={tools}"]
        result = cli("eval", *settings, "eval.tool_timeout=3", "eval.run_tools=true", "output_dir=out", *more)
    (record,) = tiny.metrics(folder / "out")["evals"]
    return result, record["categories"]["tasks"], tiny.read(folder / "out/eval" / record["name"] / "episodes.jsonl")


@pytest.mark.parametrize("tools", ["shop_tools.py", "mcp.json"])
def test_tools_that_hang_or_die_fail_their_task_and_leave_no_process(cli, folder, tools):
    tasks = [shop.asking_for("hang"), BUY, shop.asking_for("die"), shop.asking_for("bad"), BUY]
    result, counts, episodes = score(cli, folder, tools, tasks)
    assert (counts["strict"], counts["errors"]) == (2, {"tool failure": 2, "tool error": 1})
    assert "hung for 3 seconds in stock" in episodes[0]["verdict"]["detail"]
    assert "2 items met tools that broke down" in result.err
    # Each attempt has its own state, and passes on the id that it was really given.
    for episode in (episodes[1], episodes[4]):
        assert json.loads(episode["messages"][2]["content"]) == {"order_id": 101}
    assert not still_running(folder)
    page = (folder / "out/report.html").read_text()
    assert "call: stock({&#34;item&#34;: &#34;bad&#34;})" in page and "assistant: Three." in page


def test_tasks_run_over_http_and_a_server_that_hangs_or_dies_fails_only_its_tasks(cli, folder):
    with http_server(folder) as url:
        tasks = [BUY, shop.asking_for("hang"), shop.asking_for("jam"), shop.asking_for("die")]
        _, _, episodes = score(cli, folder, url, tasks, "eval.batch_size=1")
    errors = [episode["verdict"]["error"] for episode in episodes]
    assert errors == [None, "tool failure", None, "tool failure"]


@pytest.mark.parametrize("tools", ["shop_tools.py", "shop_server.py"])
def test_a_source_gives_its_schemas_and_marks_and_returns_errors_to_the_model(folder, tools):
    executor = executor_for([folder / tools], timeout=20)
    assert [tool.name for tool in executor.tools] == ["stock", "order", "pay"] and executor.read_only == {"stock"}
    assert not (folder / "pids").exists()
    with closing(Session(executor)) as session:
        wrong_type = session.call(Call("pay", {"order_id": "soon"}))
        assert wrong_type.failed and "valid integer" in wrong_type.text
        assert session.call(Call("stock", {"item": "bad"})).failed
        assert [json.loads(session.call(Call("order", {"item": "é"})).text)["order_id"] for _ in "ab"] == [101, 102]


def test_listing_a_server_file_leaves_logging_as_it_was(folder, monkeypatch):
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    assert len(open_tools(folder / "shop_server.py").tools) == 3
    assert not root.handlers and not root.isEnabledFor(logging.INFO)


def test_a_rollout_that_is_given_up_ends_its_processes(folder):
    tasks = own_tasks(
        [shop.asking_for("tea"), BUY], ToolAccess(executor_for([folder / "shop_tools.py"], 20), run_all=True)
    )
    policy = Scripted(call("stock", item="tea"), say("Three."))
    with closing(rollout(policy, tasks.tasks, 1, tasks.max_steps)) as episodes:
        assert next(episodes).verdict.strict and len(still_running(folder)) == 1
    assert not still_running(folder)


@pytest.mark.parametrize(
    "check, item, error",
    [
        ("return orders == ['coffee']", "coffee", None),
        ("assert task['id'] == 'other'", "tea", "wrong state"),
        ("return None", "coffee", "wrong value"),
        ("return 1 / 0", "tea", "tool failure"),
    ],
)
def test_a_python_file_may_judge_the_final_state_itself(folder, check, item, error):
    (folder / "shop_tools.py").write_text(f"{shop.TOOLS_FILE}\n\ndef _check_task(task):\n    {check}\n")
    tasks = own_tasks([BUY], ToolAccess(executor_for([folder / "shop_tools.py"], 20), run_all=True))
    replies = [call("order", item=item), call("pay", order_id=101), say("Done."), call("stock", item="tea"), say("3")]
    (episode,) = rollout(Scripted(*replies), tasks.tasks, 1, tasks.max_steps)
    assert episode.verdict.error == error and len(episode.replies) == 5


def test_several_attempts_are_sampled_and_a_repeat_runs_no_tool_again(cli, folder):
    bodies = []

    def fickle(body, headers):
        bodies.append(body)
        gives_up = "jam" in body["messages"][0]["content"] and sum("jam" in str(each) for each in bodies) == 1
        return standins.completion("No.") if gives_up else good_model(body, headers)

    tiny.write(folder / "tasks.jsonl", [shop.asking_for("tea"), shop.asking_for("jam")])
    with standins.chat_endpoint(fickle) as url:
        settings = [f"eval.endpoint.url={url}", "eval.endpoint.concurrency=1", "target=native", "output_dir=out"]
        settings += ["eval.tasks=tasks.jsonl", "eval.tools=shop_tools.py", "eval.attempts=2"]
        first = cli("eval", *settings)
        ran = (folder / "pids").read_text()
        assert cli("eval", *settings).out == first.out and (folder / "pids").read_text() == ran
    counts = tiny.metrics(folder / "out")["evals"][0]["categories"]["tasks"]
    assert (counts["strict"], counts["total"], counts["attempts"], counts["all_attempts"]) == (3, 4, 2, 0.5)
    assert "2 items, 2 attempts each" in first.out and "passed on every attempt" in first.out
    assert {body["temperature"] for body in bodies} == {0.7} and len({body["seed"] for body in bodies}) == len(bodies)


@pytest.mark.parametrize(
    "content, message",
    [
        ({"mcpServers": {"a": {"command": "no-such-program-here"}}}, "server a failed while it started"),
        ({"mcpServers": {"a": {"command": sys.executable, "args": ["-c", "exit('No key.')"]}}}, "last output: No key"),
        ({"servers": {"a": {"args": []}}}, "a url, or a command"),
        ({"mcpServers": {"a": {"type": "sse", "url": "http://127.0.0.1/sse"}}}, "SSE"),
        ({"mcpServers": {"a": {"command": "x", "disabled": True}}}, "no server that is enabled"),
        ({"mcpServers": []}, "must map"),
        ([tool.to_json() for tool in shop.TOOLS], "only schemas"),
    ],
)
def test_tools_that_cannot_be_run_get_a_message(tmp_path, content, message):
    (tmp_path / "tools.json").write_text(json.dumps(content))
    with pytest.raises(UsageError, match=message):
        executor_for([tmp_path / "tools.json"], 5)


def test_a_web_server_that_does_not_speak_mcp_is_named_without_its_secrets():
    with standins.serving(lambda *_: (404, b"")) as url, pytest.raises(UsageError) as refused:
        open_tools(f"{url}/mcp?key=sesame")
    assert f"{url}/mcp failed while it started" in str(refused.value) and "sesame" not in str(refused.value)


def test_tasks_for_other_tools_are_refused():
    with pytest.raises(UsageError, match="calls order, which the tools to run do not have"):
        own_tasks([BUY], ToolAccess(executor_for(["calculator"], 5)))


def test_an_agent_takes_servers_beside_functions_and_goes_on_after_a_crash(folder):
    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **_):
            return self

    def greet(name: str) -> str:
        return f"Hello, {name}."

    steps = [("order", {"item": "a"}), ("order", {"item": "b"}), ("stock", {"item": "die"})]
    steps += [("order", {"item": "c"}), ("greet", {"name": "you"})]
    replies = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": "1"}]) for name, args in steps]
    agent = tooltune.create_agent(Model(messages=iter([*replies, "Done."])), [folder / "mcp.json", greet])
    results = [each for each in agent.invoke({"messages": [("user", "Go.")]})["messages"] if each.type == "tool"]
    assert [each.status for each in results] == ["success", "success", "error", "success", "success"]
    assert [json.loads(results[place].content)["order_id"] for place in (0, 1, 3)] == [101, 102, 101]
