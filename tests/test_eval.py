import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from random import Random

import httpx
import pytest
import torch
from safetensors.torch import save_file

from tests import standins, tiny
from tests.tiny import WEATHER, calls, trace, user
from tooltune.config import TargetConfig
from tooltune.formats.frames import format_for
from tooltune.generation import cpu, models
from tooltune.generation.decoding import Row, decode
from tooltune.generation.local import LocalPolicy
from tooltune.generation.request import Request, Sampling
from tooltune.generation.shots import Shots

KEY = "secret-key-0123456789"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("qwen3", {"folded": True}),
        ("mistral", {"sliding_window": 8}),
        ("gpt2", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_batched_decoding_equals_generate(kind, options):
    folded = options.pop("folded", False)
    model, rng = tiny.random_model(kind, **options).eval(), Random(0)
    prefix = rng.choices(range(3, 64), k=9)
    rows = [
        Row(prefix + rng.choices(range(3, 64), k=rng.randint(0, 90)), limit=rng.choice([2, 3, 3, 5, 5, 5, 130]))
        for _ in range(20)
    ]
    with cpu.folded_attention(model) if folded else nullcontext():
        assert folded == ("folded" in model.config._attn_implementation)
        assert sum(bool(row.status) for row in decode(model, rows, [2], batch_size=12)) == len(rows)
    for row in rows:
        ids = torch.tensor([row.prompt])
        wanted = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=row.limit,
            do_sample=False,
            eos_token_id=2,
            pad_token_id=2,
        )
        assert row.new + [2] * (row.status == "ok") == wanted[0, len(row.prompt) :].tolist()


def test_a_base_model_is_stopped_where_it_starts_the_next_turn():
    class Scripted(LocalPolicy):
        def row(self, request):
            row = super().row(request)
            row.choose = lambda *_: script[len(row.new)]
            return row

    tokenizer = tiny.tokenizer(None)
    loaded = models.LoadedModel(
        tiny.random_model(vocabulary=len(tokenizer)), tokenizer, format_for(tokenizer, TargetConfig())
    )
    script = loaded.encode('[{"name": "weather", "arguments": {"city": "Oslo"}}]' + "\n### User\nAnd in Bergen?" * 20)
    ((_, reply),) = Scripted(loaded).replies(
        [Request((WEATHER,), (user("Weather in Oslo?"),), sampling=Sampling(len(script)))]
    )
    assert (reply.status, [call.arguments for call in reply.calls]) == ("ok", [{"city": "Oslo"}])


def test_the_whole_benchmark_has_its_test_part_beside_it(cli, model):
    words = ["eval", f"model.name={model}", "eval.categories=live_parallel", "eval.max_new_tokens=2", "output_dir=e"]
    out = cli(*words, "eval.split=all").out
    cli(*words, "eval.limit=null")
    whole, test = json.loads(Path("e/metrics.json").read_text())["evals"]
    assert whole["test_part"] == test["categories"] != whole["categories"]
    assert "all split, 16 items" in out and "test split, 12 items" in out


def test_an_evaluation_goes_on_and_is_scored_again_without_the_model(cli, tuned, lessons, monkeypatch):
    words = ["eval", tuned, f"eval.path={lessons}", "output_dir=e"]
    cli(*words)
    (file,) = Path("e").glob("eval/*/predictions.jsonl")
    whole = file.read_bytes().splitlines(keepends=True)
    marked = json.dumps(json.loads(whole[0]) | {"calls": [], "text": "saved"}).encode() + b"\n"
    file.write_bytes(marked + whole[1] + whole[2][:20])
    cli(*words)
    assert file.read_bytes().splitlines(keepends=True) == [marked, *whole[1:]]
    monkeypatch.setattr(models, "load", None)
    cli(*words)
    (record,) = tiny.metrics("e")["evals"]
    assert record["categories"]["own"]["errors"] == {"no call": 1}


def test_other_settings_or_another_model_never_mix_in(cli, tuned, model, lessons):
    for guided in ("off", "json"):
        cli("eval", tuned, f"eval.path={lessons}", "output_dir=e", f"eval.guided={guided}")
    assert [each["guided"] for each in tiny.metrics("e")["evals"]] == ["off", "json"]
    assert "another model" in cli("eval", f"model.name={model}", f"eval.path={lessons}", "output_dir=e", code=2).err
    assert "trained with target=json, not hybrid" in cli("eval", tuned, "target=hybrid", code=2).err


@pytest.mark.parametrize("damage", ["weights", "config"])
def test_an_adapter_that_matches_nothing_is_an_error(cli, tuned, damage):
    shutil.copytree(tuned / "adapter", "odd")
    if damage == "weights":
        save_file(
            {name.replace("layers", "blocks"): value for name, value in tiny.weights(tuned).items()},
            "odd/adapter_model.safetensors",
        )
    else:
        config = Path("odd/adapter_config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["c_attn"]}))
    assert "base model" in cli("eval", "odd", "eval.limit=1", "output_dir=e", code=2).err
    assert not Path("e/metrics.json").exists() or not tiny.metrics("e")["evals"]


def test_shots_are_fixed_or_similar_and_never_the_question_itself():
    def asked(query, similar):
        request = Shots(tiny.LESSONS, 1, similar).add(Request((tiny.NOTE,), (user(query),)))
        return request.turns[0].content, [each.name for each in request.shown]

    assert asked("Rome and Paris?", False) == ("What is 2 + 3?", ["add"])
    assert asked("Rome and Paris?", True) == ("Oslo and Rome?", ["weather"])
    assert asked("Oslo and Rome?", True)[0] != "Oslo and Rome?"


def cities(count):
    return tiny.write(
        "own.jsonl",
        [trace([WEATHER], user(str(n)), calls(("weather", {"city": str(n)})), name=f"city{n}") for n in range(count)],
    )


def right(city):
    return standins.completion(json.dumps([{"name": "weather", "arguments": {"city": city}}]))


def test_failures_count_as_wrong_are_listed_and_are_tried_again(cli, monkeypatch):
    broken, busy, lock = {"8", "9"}, [0, 0], threading.Lock()

    def answer(method, path, headers, body):
        city = json.loads(body)["messages"][-1]["content"]
        with lock:
            busy[:] = busy[0] + 1, max(busy[1], busy[0] + 1)
        time.sleep(0.02)
        with lock:
            busy[0] -= 1
        assert headers["authorization"] == f"Bearer {KEY}"
        return (500, {"error": f"bad {KEY}"}) if city in broken else right(city if city not in "67" else "x")

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with standins.serving(answer) as url:
        words = [
            "eval",
            f"eval.path={cities(10)}",
            f"eval.endpoint.url={url}/v1",
            "eval.endpoint.retries=0",
            "eval.endpoint.concurrency=3",
            "output_dir=e",
        ]
        result = cli(*words)
        assert "60.0" in result.out and "8:city8#1, 9:city9#1" in result.err and busy[1] <= 3
        assert not any(KEY.encode() in file.read_bytes() for file in Path("e").rglob("*.*"))
        broken.clear()
        assert "80.0" in cli(*words).out


def test_an_endpoint_is_retried_after_a_limit_or_a_time_out(cli):
    seen = []

    def answer(*request):
        seen.append(json.loads(request[3])["messages"])
        time.sleep(1.5 * (len(seen) == 2))
        return (429, {}, {"retry-after": "0"}) if len(seen) == 1 else right("0")

    with standins.serving(answer) as url:
        shots = ["eval.shots=1", "eval.shots_path=synth:calculator:1"]
        cli(
            "eval",
            f"eval.path={cities(1)}",
            f"eval.endpoint.url={url}",
            "eval.endpoint.timeout=1",
            *shots,
            "output_dir=e",
        )
    (record,) = tiny.metrics("e")["evals"]
    assert len(seen) == 3 and len(seen[0]) > 4 and (record["shots"], record["categories"]["own"]["strict"]) == (1, 1)


def test_native_tools_survive_names_with_dots(cli):
    def answer(*request):
        (name,) = (each["function"]["name"] for each in json.loads(request[3])["tools"])
        return (
            standins.completion(tool_calls=[{"function": {"name": name, "arguments": "{}"}}])
            if name == "a_b"
            else (400, {})
        )

    tiny.write("own.jsonl", [trace([tiny.tool("a.b")], user("Go"), calls(("a.b", {})))])
    with standins.serving(answer) as url:
        assert (
            "100.0"
            in cli("eval", "eval.path=own.jsonl", f"eval.endpoint.url={url}", "eval.endpoint.native_tools=true").out
        )


def test_a_refused_key_or_a_dead_server_is_an_error_not_a_score(cli):
    with standins.serving(lambda *_: (401, {})) as url:
        assert "OPENAI_API_KEY" in cli("eval", f"eval.path={cities(1)}", f"eval.endpoint.url={url}", code=2).err
    assert (
        "Nothing answers"
        in cli("eval", "eval.path=own.jsonl", f"eval.endpoint.url={url}", "eval.endpoint.retries=0", code=2).err
    )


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
