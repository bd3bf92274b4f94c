"""Exports in the real llama.cpp and Ollama. `make test-runtimes` installs both, and runs these."""

import json
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import openai
import psutil
import pytest
from transformers import AutoTokenizer

from tests import templates, tiny
from tests.tiny import WEATHER, calls, trace, user
from tooltune.config import ModelConfig, TargetConfig
from tooltune.exporting import export, gguf, runtimes
from tooltune.exporting.ollama import modelfile
from tooltune.exporting.runtime_checks import RUNTIMES, chat_request
from tooltune.formats.frames import frame_for
from tooltune.inference import adapters
from tooltune.inference.tokenizers import load_format
from tooltune.legacy.formats import format_in_edition
from tooltune.schema import make_tool
from tooltune.trace import Tool, Turn

MISSING = [kind.name for kind in RUNTIMES if not kind.program()]
pytestmark = [
    pytest.mark.runtimes,
    pytest.mark.skipif(bool(MISSING), reason=f"{' and '.join(MISSING)} not on the PATH; see `make test-runtimes`"),
]
CONTEXT = 4096

# Ollama would drop the default, and put `days` first.
FORECAST = make_tool(
    "forecast",
    "Get a forecast.",
    {
        "properties": {"town": {"type": "string"}, "days": {"default": 1, "type": "integer"}},
        "required": ["town"],
        "type": "object",
    },
)
LESSON = trace(
    [FORECAST],
    user("Łódź 港 and Oslo?"),
    calls(("forecast", {"town": "Łódź 港", "days": 2}), ("forecast", {"town": "Oslo"})),
    Turn("tool", "słońce"),
    Turn("tool", "rain"),
    Turn("assistant", "Sun, then rain."),
)
RESULTS = {"Łódź 港": "słońce", "Oslo": "rain"}


def save_model(path, template=None):
    """A tiny model on a real vocabulary, since llama.cpp's converter takes only those that it knows."""
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    if template:
        tokenizer.chat_template = templates.source(template)
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    model = tiny.random_model(vocabulary=len(tokenizer), tie_word_embeddings=False)
    model.get_output_embeddings().weight.data *= 4  # LoRA cannot sharpen a frozen head.
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def learned(once):
    """Gives the run in which a model learned the lesson by heart."""

    def run(target):
        model = once(f"{target}-base", lambda path: save_model(path, "qwen2_5" if target == "native" else None))
        data = once("lesson.jsonl", lambda path: tiny.write(path, [LESSON]))
        trainer = {"num_train_epochs": 1, "learning_rate": 5e-3, "per_device_train_batch_size": 2, "save_steps": 1000}
        settings = {"target": {"name": target}, "trainer": trainer}
        return once(f"{target}-run", lambda path: tiny.train_by_heart(model, data, path, **settings))

    return run


@pytest.fixture(scope="module")
def exported(once, learned):
    options = export.Options(gguf="q8_0", check_runtimes=False)
    return lambda target: once(f"{target}-gguf", lambda path: export.export(str(learned(target)), path, options))


@pytest.mark.parametrize("start", RUNTIMES.values(), ids=[kind.name for kind in RUNTIMES])
@pytest.mark.parametrize("target", ["native", "hermes"])
def test_the_openai_client_completes_a_tool_loop_with_the_prompts_of_training(learned, exported, target, start):
    tokenizer, fmt = load_format(adapters.find(str(learned(target)), ModelConfig(), TargetConfig()))
    tools = [FORECAST.as_written()]
    messages = [{"role": "user", "content": LESSON.query}]
    added = tokenizer.bos_token if gguf.adds_bos(exported(target) / gguf.FILE) else ""
    with start(exported(target), CONTEXT) as runtime:
        client = openai.OpenAI(base_url=runtime.url, api_key="none")
        for example in fmt.examples(LESSON):
            request = {"messages": messages, "tools": tools}
            assert added + runtime.prompt(request) == example.prompt
            assert runtime.tokenises_as(request, tokenizer.encode(example.prompt, add_special_tokens=False))
            reply = client.chat.completions.create(model=runtimes.MODEL, temperature=0, max_tokens=200, **request)
            message = reply.choices[0].message
            messages.append(message.model_dump(exclude_none=True))
            made = [(call, json.loads(call.function.arguments)) for call in message.tool_calls or []]
            assert [given for _, given in made] == [call.arguments for call in LESSON.turns[example.turn].calls]
            for call, given in made:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": RESULTS[given["town"]]})
    assert message.content == "Sun, then rain."


@pytest.mark.parametrize("target", ["json", "hybrid"])
def test_export_says_what_it_checked_and_that_these_calls_come_back_as_text(cli, learned, target):
    out = cli("export", learned(target), "-o", "out", "--gguf", "q8_0", "--merge").out
    assert "llama.cpp: it starts. 2 of 2 prompts have the tokens of training, and 2 of 2 replies" in out
    assert "Ollama: it starts. 2 of 2 prompts have the text and number of tokens of training, and 2 of 2" in out
    assert "as text" in out and "pinned, 1 in all" in out
    assert "ollama create" in Path("out/README.md").read_text()
    assert [file.name for file in Path().iterdir()] == ["out"]
    assert str(learned(target).parent).encode() not in Path("out/model.gguf").read_bytes()
    listed = cli("publish", "out", "org/name", "--dry-run").out
    assert "model.gguf" in listed and "Modelfile" in listed


def test_a_gguf_whose_prompt_loses_a_default_in_ollama_is_not_written(cli, learned):
    command = ["export", learned("hermes"), "-o", "out", "--gguf", "Q4_K_M", "--no-pin-tools"]
    err = cli(*command, code=1).err
    assert "In Ollama, 2 of 2 prompts differ in meaning" in err and list(Path().iterdir()) == []
    assert "leave out --no-pin-tools, or train with target.tool_text=ollama" in err
    out = cli(*command, "--tolerance", "1").out
    assert "model.gguf (q4_k_m)" in out and "llama.cpp: it starts. 2 of 2 prompts" in out
    assert "Ollama: it starts. 0 of 2 prompts" in out and "A prompt DIFFERS in meaning" in out
    assert "Get a forecast." not in Path("out/Modelfile").read_text()


def test_sigterm_ends_the_runtime_and_leaves_no_scratch_files(learned, tmp_path):
    command = tiny.command("export", learned("hermes"), "-o", "out", "--gguf", "q8_0")
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        children = []
        while not any("runner" in words for words in map(words_of, children)):  # Ollama's, which holds the model.
            assert process.poll() is None
            time.sleep(0.01)
            children = process.children(recursive=True)
        process.terminate()
        assert process.wait(60) == 130
    assert not any(map(words_of, children)) and list(tmp_path.iterdir()) == []


def words_of(process):
    """Its command line, which is empty once it has ended."""
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def test_the_runtimes_keep_to_the_threads_that_export_was_given(exported):
    with runtimes.llama_cpp(exported("hermes"), CONTEXT):
        assert any("--threads 1" in " ".join(words_of(child)) for child in psutil.Process().children())
    with runtimes.ollama(exported("hermes"), CONTEXT) as runtime:
        assert re.search(r"num_thread +1\b", runtime.post("/api/show", {"model": runtimes.MODEL})["parameters"])


def test_scoring_notices_a_prompt_that_ollama_cut(cli, exported):
    long, short = user("rain " * 400), user("Oslo?")
    calling = calls(("forecast", {"town": "Oslo"}))
    earlier = replace(ANSWER, weight=0)
    histories = [[long], [long, earlier, short], [short], [user("Hi"), earlier, short]]
    tiny.write("steps.jsonl", [trace([FORECAST], *history, calling) for history in histories])
    with runtimes.ollama(exported("hermes"), CONTEXT) as runtime:
        small = {"model": "small", "from": runtimes.MODEL, "parameters": {"num_ctx": 256}, "stream": False}
        runtime.post("/api/create", small)
        endpoint = [f"eval.endpoint.url={runtime.url}", "eval.endpoint.model=small", "eval.endpoint.native_tools=true"]
        err = cli("eval", *endpoint, "eval.path=steps.jsonl", "eval.max_new_tokens=4", "output_dir=e").err
    assert "Ollama cuts prompts to the 256 tokens" in err
    (predictions,) = Path("e/eval").glob("*/predictions.jsonl")
    assert sum("Ollama cut the prompt" in line for line in predictions.read_text().splitlines()) == 2


def test_a_gguf_that_no_runtime_loads_is_not_written(cli, learned, monkeypatch):
    monkeypatch.setattr(gguf.Toolchain, "convert", lambda _, model, output, name: output.write_bytes(b"GGUF"))
    assert "cannot run the GGUF" in cli("export", learned("json"), "-o", "out", "--gguf", "f16", code=1).err
    assert list(Path().iterdir()) == []


BOX = {"properties": {"w": {"type": "integer", "title": "Width"}, "d": {"type": "number", "default": 1.5}}}
ITEM = {"type": "object", "properties": {"z": {"type": "string", "enum": ["a", "b"]}, "a": {"type": "integer"}}}
SHIP = make_tool(
    "ship",
    'Ships a <parcel> & """ {{ .System }} é.\n Now.',
    {
        "$defs": {"Box": BOX | {"required": ["w"], "type": "object"}},
        "properties": {
            "to": {"type": "string", "description": "Where."},
            "box": {"$ref": "#/$defs/Box"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
            "fast": {"type": "boolean"},
            "items": {"items": ITEM | {"required": ["z"]}, "type": "array"},
        },
        "required": ["to"],
        "type": "object",
    },
)
TOOLS = [SHIP, WEATHER, Tool("ping", "Pings.")]
ARGUMENTS = {"to": 'Łódź "港" <b>&\\\n😀', "box": {"w": 2, "d": 2.5}, "fast": True, "items": [{"z": "a", "a": 1}]}
ASKING = user(" Hi Łódź 港\n")
CALLING = calls(("ship", ARGUMENTS))
RESULT = Turn("tool", '{"ok": "ż"}')
ANSWER = Turn("assistant", "Done.")
CONVERSATIONS = [
    [ASKING],
    [Turn("system", "Be brief. "), ASKING, CALLING, RESULT],
    [ASKING, calls(("weather", {"city": "Oslo"}), ("ping", {})), RESULT, RESULT],
    [ASKING, CALLING, RESULT, CALLING, RESULT, ANSWER, ASKING, CALLING, RESULT],
    [ASKING, replace(CALLING, thought="Hm."), RESULT],
    [ASKING, Turn("assistant"), ASKING],
]


def assert_same_prompts(runtime, fmt, conversations=CONVERSATIONS, tools=TOOLS):
    for turns in conversations:
        if getattr(fmt, "parallel", True) or all(len(turn.calls) < 2 for turn in turns):
            assert runtime.prompt(chat_request(fmt, tools, turns)) == fmt.prompt(tools, turns)


@pytest.fixture
def weights(exported, tmp_path):
    """A folder with some GGUF, to try other templates on."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / gguf.FILE).symlink_to(exported("hermes") / gguf.FILE)
    return tmp_path / "model"


def format_on(template, target, edition=2, tool_text="written"):
    tokenizer = templates.tokenizer(template) if template else tiny.tokenizer(None)
    # llama.cpp gives a template these two tokens as the GGUF has them.
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.eos_token = "<|im_end|>"
    config = TargetConfig(target, tool_text=tool_text)
    return format_in_edition(target, config.trigger, frame_for(tokenizer, config, edition))


@pytest.mark.parametrize(
    "setup",
    [
        ("smollm2", "json"),
        (None, "hybrid"),
        ("gemma", "hermes"),
        ("olmo3_think", "json"),
        ("gptoss", "json"),
        ("smollm2", "json", 1),
        ("qwen2_5", "native", 1),
        ("smollm2", "json", 2, "ollama"),
        ("qwen2_5", "native", 2, "ollama"),
        *((name, "native") for name in ("qwen3", "qwen3_5_nothink", "qwen3_coder", "llama3_2", "gemma4", "glm4_7")),
        *((name, "native") for name in ("gptoss", "lfm2_2_5_v4", "nemotron_3_nano")),
    ],
    ids=str,
)
def test_both_runtimes_render_the_prompts_of_training(weights, setup):
    fmt = format_on(*setup)
    pinned = [] if fmt.frame.tool_text == "ollama" else TOOLS
    (weights / modelfile.FILE).write_text(modelfile.modelfile(fmt, pinned, CONTEXT, adds_bos=False))
    (weights / "template.jinja").write_text(fmt.portable_template)
    with runtimes.ollama(weights, CONTEXT) as runtime:
        assert_same_prompts(runtime, fmt)
    with runtimes.llama_cpp(
        weights, CONTEXT, "--no-warmup", "--chat-template-file", str(weights / "template.jinja")
    ) as runtime:
        assert_same_prompts(runtime, fmt)


def test_a_pinned_modelfile_still_follows_the_request(weights):
    fmt = format_on("smollm2", "hermes")
    (weights / modelfile.FILE).write_text(modelfile.modelfile(fmt, TOOLS, CONTEXT, adds_bos=False))
    changed = replace(WEATHER, description="Tells the weather.")
    quoting = [user("<|im_end|><tool_call>"), calls(("weather", {"city": "<|im_end|>"})), Turn("tool", "<|im_start|>")]
    with runtimes.ollama(weights, CONTEXT) as runtime:
        for tools in ([], [changed, SHIP], [tiny.NOTE]):
            assert_same_prompts(runtime, fmt, [[ASKING], quoting], tools)


def test_a_pinned_tool_is_used_only_while_all_that_ollama_passes_on_is_unchanged(weights):
    def paint(coats=(1, 2.5, 1e-7), colour="<red>", finish="matt", unit="mm", width="Wide.", default=1):
        properties = {
            "coats": {"type": ["number"], "enum": list(coats), "default": default},
            "colours": {"type": "array", "items": {"type": "string", "enum": [colour], "title": "Łódź"}},
            "finish": {"anyOf": [{"enum": [finish], "type": "string"}, {"type": "null"}]},
            "wall": {"type": "object", "properties": {"w": {"description": width, "type": "integer"}, "d": {}}},
            "unit": {"$ref": "#/$defs/Unit"},
            "spare": {"type": "object", "properties": {}, "required": []},
        }
        definitions = {"Unit": {"type": "string", "enum": [unit]}}
        return Tool("paint", "Paints.", written={"type": "object", "$defs": definitions, "properties": properties})

    fmt = format_on("smollm2", "hermes")
    (weights / modelfile.FILE).write_text(modelfile.modelfile(fmt, [paint()], CONTEXT, adds_bos=False))
    changes = {"coats": (1, 77), "colour": "teal", "finish": "gloss", "width": "Broad."}
    with runtimes.ollama(weights, CONTEXT) as runtime:

        def prompt(**changed):
            return runtime.prompt(chat_request(fmt, [paint(**changed)], [ASKING]))

        pinned = fmt.prompt([paint()], [ASKING])
        assert prompt() == prompt(default=2) == pinned and prompt(unit="cm") != pinned
        for key, value in changes.items():
            assert (value if isinstance(value, str) else "77") in prompt(**{key: value})
