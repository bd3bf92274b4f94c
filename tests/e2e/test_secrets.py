"""Made-up secrets are planted in every input, and searched for in all that the commands write, print and send."""

import json
import string
from dataclasses import replace
from pathlib import Path
from random import Random

from tests import tiny
from tests.standins import chat_endpoint, completion
from tests.teacher import TOOLS_FILE, Teacher
from tests.tiny import calls, tool, trace, user
from tooltune.config import TargetConfig
from tooltune.exporting.ollama.modelfile import modelfile
from tooltune.exporting.samples import Samples
from tooltune.formats.frames import format_for
from tooltune.trace import Turn

_rng = Random(0)
SECRETS = {
    place: prefix + "".join(_rng.choices(string.ascii_letters + string.digits, k=36))
    for place, prefix in {
        "query": "gsk_",
        "system": "sk-proj-",
        "result": "rk_live_",
        "schema": "ghp_",
        "live": "hf_",
        "docstring": "xai-",
        "address": "",
    }.items()
} | {"password": "plum-" + "orchard"}

LOGIN = tool("login", ["password"], password="string", token={"type": "string", "default": SECRETS["schema"]})
PLANTED = trace(
    [LOGIN],
    Turn("system", f"The key is {SECRETS['system']}."),
    user(f"Log in with {SECRETS['password']} and {SECRETS['query']}"),
    calls(("login", {"password": SECRETS["password"]})),
    Turn("tool", json.dumps({"key": SECRETS["result"], "db": f"postgres://app:{SECRETS['address']}@db/main"})),
    Turn("assistant", "Done."),
)
LIVE_TOOLS = f'''
from pathlib import Path

READ_ONLY = ["login"]


def login(password: str, token: str = "{SECRETS["schema"]}") -> dict:
    """Log in. Try {SECRETS["docstring"]}"""
    Path(__file__).with_name("given").write_text(password)
    return {{"key": "{SECRETS["live"]}"}}
'''


def test_no_command_writes_prints_or_sends_a_secret(cli, model, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    inputs = Path("inputs")
    inputs.mkdir()
    broken = PLANTED.to_json() | {"messages": [*PLANTED.to_json()["messages"], {"role": "narrator"}]}
    data = tiny.write(inputs / "data.jsonl", [PLANTED, PLANTED, broken, *tiny.LESSONS])
    tasks = tiny.write(inputs / "tasks.jsonl", [replace(PLANTED, id="task")])
    (inputs / "login.py").write_text(LIVE_TOOLS)
    (inputs / "garden.py").write_text(
        TOOLS_FILE.replace('{"sky":', f'{{"key": "{SECRETS["live"]}", "sky":') + LIVE_TOOLS.replace("READ_ONLY", "_")
    )
    scoring = [f"eval.path={tasks}", f"eval.tasks={tasks}", f"eval.tools={inputs}/login.py", "eval.max_new_tokens=12"]
    sent = []

    def answer(body, headers):
        """Passes back the stand-in that the user's turn has in the place of the password."""
        sent.append(body)
        if body["messages"][-1]["role"] != "user":
            return completion("Done.")
        arguments = json.dumps({"password": body["messages"][-1]["content"].split()[3]})
        made = {"id": "c", "type": "function", "function": {"name": "login", "arguments": arguments}}
        return completion(None, "tool_calls", tool_calls=[made])

    results = [cli("convert", data, "-o", "converted.jsonl", "--report", "report.json")]
    training = [f"model.name={model}", f"data.path={data}", "data.decontaminate=false", "data.replay=0"]
    results += [cli("train", *training, *scoring, "trainer.max_steps=1", "tracker=wandb", "output_dir=run")]
    results += [cli("eval", "run", *scoring, "tracker=wandb", "output_dir=local")]
    with chat_endpoint(answer) as url:
        results += [
            cli(
                "eval",
                *scoring,
                f"eval.endpoint.url={url}/v1",
                "eval.endpoint.native_tools=true",
                "tracker=wandb",
                "output_dir=remote",
            )
        ]
    assert (inputs / "given").read_text() == SECRETS["password"]
    teacher = Teacher()
    with teacher.serving() as where:
        results += [cli("generate", inputs / "garden.py", "-o", "made.jsonl", "-n", "12", "--seeds", tasks, *where)]
    sampling = ["--pairs", "pairs.jsonl", "--tools", inputs / "login.py", "--attempts", "2", "--max-new-tokens", "12"]
    results += [cli("sample", "run", tasks, "-o", "sampled.jsonl", *sampling)]
    results += [cli("export", "run", "-o", "exported", "--traces", tasks, "--tolerance", "1")]
    results += [cli("report", "run", "local", "remote", "-o", "all.html")]

    written = {
        str(file): file.read_bytes() for file in Path().rglob("*") if file.is_file() and inputs not in file.parents
    }
    assert any(name.endswith(".wandb") for name in written) and b"REDACTED_KEY" in written["converted.rejects.jsonl"]
    assert "REDACTED_KEY" in str(sent) and "REDACTED_KEY" in str(teacher.bodies)
    # llama.cpp's converter does not take the tiny model's vocabulary, so the Modelfile is written apart.
    pinned = modelfile(format_for(tiny.tokenizer(), TargetConfig()), Samples.find(None, tasks).tools(), 4096, False)
    assert "REDACTED_KEY" in pinned
    others = {"requests": [sent, teacher.bodies], "terminal": results, "Modelfile": pinned}
    everything = written | {name: repr(value).encode() for name, value in others.items()}
    assert [
        (name, place) for name, text in everything.items() for place, key in SECRETS.items() if key.encode() in text
    ] == []
