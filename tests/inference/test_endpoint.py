"""Scoring a model behind an OpenAI-compatible endpoint."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import pytest

from tests import standins, tiny
from tests.tiny import WEATHER, calls, trace, user

KEY = "secret-key-0123456789"


@pytest.fixture
def score(cli):
    """Scores `count` questions whose right call names the question's own number."""

    def run(url, *words, count=1, code=0):
        traces = [
            trace([WEATHER], user(str(n)), calls(("weather", {"city": str(n)})), name=f"city{n}") for n in range(count)
        ]
        path = tiny.write("own.jsonl", traces)
        return cli("eval", f"eval.path={path}", f"eval.endpoint.url={url}/v1", "output_dir=e", *words, code=code)

    return run


def asked(body):
    return body["messages"][-1]["content"]


def call_for(city):
    return standins.completion(json.dumps([{"name": "weather", "arguments": {"city": city}}]))


def right(body, _headers=None):
    return call_for(asked(body))


def test_failed_requests_leave_no_score_and_are_tried_again(score, monkeypatch):
    broken = {"8", "9"}
    places = threading.Semaphore(3)

    def answer(body, headers):
        if headers["authorization"] != f"Bearer {KEY}" or not places.acquire(blocking=False):
            return 401, {"error": "a wrong key, or more than three requests at once"}
        time.sleep(0.02)
        places.release()
        if asked(body) in broken:
            return 500, {"error": f"bad {KEY}"}
        return call_for("x") if asked(body) in "67" else right(body)

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    words = ["eval.endpoint.retries=0", "eval.endpoint.concurrency=3"]
    with standins.chat_endpoint(answer) as url:
        result = score(url, *words, count=10, code=1)
        assert "2 of 10 items got no reply" in result.err and not tiny.metrics("e")["evals"]
        assert not any(KEY.encode() in file.read_bytes() for file in Path("e").rglob("*") if file.is_file())
        broken.clear()
        assert "80.0" in score(url, *words, count=10).out


def test_a_request_is_retried_after_a_limit_or_a_time_out(score):
    seen = []

    def answer(body, _):
        seen.append(body["messages"])
        if len(seen) == 1:
            return 429, {}, {"retry-after": "0"}
        if len(seen) == 2:
            time.sleep(1.5)
        return right(body)

    with standins.chat_endpoint(answer) as url:
        score(url, "eval.endpoint.timeout=1", "eval.shots=1", "eval.shots_path=synth:calculator:1")
    (record,) = tiny.metrics("e")["evals"]
    assert len(seen) == 3 and len(seen[0]) > 4
    assert (record["shots"], record["categories"]["own"]["strict"]) == (1, 1)


def test_an_ordinary_model_is_asked_greedily_within_the_limit(score):
    seen = []
    with standins.chat_endpoint(lambda body, _: seen.append(body) or right(body)) as url:
        score(url, "eval.max_new_tokens=77")
    assert [(body["temperature"], body["max_tokens"]) for body in seen] == [(0, 77)]


def test_a_reasoning_model_is_asked_without_what_it_refuses(score):
    seen = []

    def answer(body, _):
        seen.append(body)
        if "max_tokens" in body:
            return standins.refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.", "max_tokens")
        if "temperature" in body:
            return standins.refusal("Unsupported value: 'temperature' does not support 0.", "temperature")
        return right(body)

    with standins.chat_endpoint(answer) as url:
        result = score(url, "eval.endpoint.concurrency=1", "eval.max_new_tokens=77", count=4)
    assert tiny.metrics("e")["evals"][0]["categories"]["own"]["strict"] == 4
    assert len(seen) == 4 + 2 and seen[-1]["max_completion_tokens"] == 77
    assert result.err.count("refuses temperature") == result.err.count("refuses max_tokens") == 1


def test_a_limit_that_is_too_high_for_one_item_fails_only_that_item(score):
    def answer(body, _):
        if asked(body) == "0":
            return standins.refusal("'max_tokens' is too large for this prompt.", "max_tokens")
        return right(body) if "max_tokens" in body else call_for("no limit was sent")

    with standins.chat_endpoint(answer) as url:
        score(url, "eval.endpoint.concurrency=1", count=100)
    assert tiny.metrics("e")["evals"][0]["categories"]["own"]["errors"] == {"failed": 1}


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (standins.refusal("out of credit"), "out of credit"),
        ((200, b"<html>Sign in</html>"), "JSONDecodeError"),
        ((200, {"choices": []}), "IndexError"),
    ],
)
def test_when_every_request_fails_there_is_no_score(score, response, said):
    responses = [response]
    with standins.chat_endpoint(lambda body, _: responses[0] if responses else right(body)) as url:
        result = score(url, count=3, code=1)
        assert said in result.err and len(result.err.splitlines()) == 1 and not result.out
        assert (tiny.metrics("e")["status"], tiny.metrics("e")["evals"]) == ("failed", [])
        responses.clear()
        assert "100.0" in score(url, count=3).out
    assert tiny.metrics("e")["status"] == "finished"


def test_an_example_that_ends_on_a_call_is_given_a_result(score):
    seen = []
    native_call = {"function": {"name": "weather", "arguments": '{"city": "0"}'}}
    examples = tiny.write("examples.jsonl", [tiny.LESSONS[2], tiny.LESSONS[0]])
    with standins.chat_endpoint(
        lambda body, _: seen.append(body) or standins.completion(tool_calls=[native_call])
    ) as url:
        result = score(url, "eval.endpoint.native_tools=true", "eval.shots=2", f"eval.shots_path={examples}")
    roles = " ".join(message["role"] for message in seen[0]["messages"])
    assert roles == "user assistant tool tool user assistant tool assistant user" and "100.0" in result.out


@pytest.mark.parametrize(
    "roles", ["user call user", "user call", "user tool", "user call tool tool", "user system user", "user assistant"]
)
def test_the_stand_in_refuses_messages_out_of_order(roles):
    shapes = {
        "call": {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]},
        "tool": {"role": "tool", "tool_call_id": "a"},
    }
    assert standins.fault_in([shapes.get(role, {"role": role}) for role in roles.split()])


def test_the_scores_are_headed_by_the_models_name(score):
    with standins.chat_endpoint(right) as url:
        out = score(url, "eval.endpoint.model=big-model").out
    assert "big-model strict" in out and "base" not in out
    assert '<th colspan="3">big-model' in Path("e/report.html").read_text()


def test_only_the_key_that_was_named_is_sent(score, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    sent = []
    with standins.chat_endpoint(lambda body, headers: sent.append(headers["authorization"]) or right(body)) as url:
        score(url, "eval.endpoint.api_key_env=NO_SUCH_VARIABLE")
    assert sent == [None]


def test_native_tools_survive_names_with_dots(cli):
    def answer(body, _):
        return standins.completion(tool_calls=[{"function": {"name": body["tools"][0]["function"]["name"]}}])

    tiny.write("own.jsonl", [trace([tiny.tool("a.b")], user("Go"), calls(("a.b", {})))])
    with standins.chat_endpoint(answer) as url:
        result = cli("eval", "eval.path=own.jsonl", f"eval.endpoint.url={url}", "eval.endpoint.native_tools=true")
    assert "100.0" in result.out


def test_a_refused_key_or_a_dead_server_is_an_error_not_a_score(score):
    with standins.chat_endpoint(lambda *_: (401, {})) as url:
        assert "OPENAI_API_KEY" in score(url, code=2).err
    assert "Nothing answers" in score(url, "eval.endpoint.retries=0", code=2).err


def test_against_transformers_serve(cli, tuned, model, lessons, tmp_path):
    """The merged weights under the base template, so the server gets the format's prompt as plain messages."""
    cli("export", tuned, "-o", "merged", "--merge")
    shutil.copy(model / "chat_template.jinja", "merged")
    port, name = tiny.free_port(), str(tmp_path / "merged")
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        name,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--device",
        "cpu",
    ]
    with subprocess.Popen(
        command, env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    ) as server:
        try:
            for _ in range(400):
                try:
                    httpx.get(f"http://127.0.0.1:{port}/health")
                    break
                except httpx.TransportError:
                    assert server.poll() is None
                    time.sleep(0.3)
            endpoint = [
                f"eval.endpoint.url=http://127.0.0.1:{port}/v1",
                f"eval.endpoint.model={name}",
                "eval.max_new_tokens=80",
            ]
            cli("eval", f"eval.path={lessons}", *endpoint, "output_dir=e")
            cli("eval", f"eval.path={lessons}", *endpoint, "eval.endpoint.native_tools=true", "output_dir=native")
        finally:
            server.kill()
    assert tiny.metrics("e")["evals"][0]["categories"]["own"]["strict"] == 7
    assert "failed" not in tiny.metrics("native")["evals"][0]["categories"]["own"]["errors"]
