import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests import standins, tiny
from tooltune.config import TargetConfig
from tooltune.exporting import export, weights
from tooltune.exporting.ollama.modelfile import modelfile
from tooltune.exporting.runtime_checks import check_runtimes
from tooltune.formats import make_format
from tooltune.formats.frames import format_for
from tooltune.inference.local import LocalPolicy
from tooltune.trace import Tool
from tooltune.training.data.tokenize import tokenise


@pytest.fixture(scope="module", params=[False, True], ids=["adapter", "merged"])
def exported(request, once, tuned):
    return once(
        f"export-{request.param}", lambda path: export.export(str(tuned), path, export.Options(merge=request.param))
    )


def test_the_exported_tokenizer_alone_gives_the_training_ids(exported):
    sample, tokenizer = tiny.LESSONS[0], tiny.tokenizer()
    trained = next(tokenise([sample], format_for(tokenizer, TargetConfig()), tokenizer))[3].ids.tolist()
    row = sample.to_json()
    assert len(row["tools"]) == 2
    assert (
        AutoTokenizer.from_pretrained(exported).apply_chat_template(row["messages"], row["tools"]).input_ids[:-1]
        == trained
    )


def test_nothing_private_goes_in(exported, tuned):
    for file in exported.iterdir():
        assert not any(
            secret.encode() in file.read_bytes() for secret in (str(tuned.parent), "lessons", "Note this")
        ), file
    assert "local files, not published" in (exported / "README.md").read_text()


def test_the_cards_snippet_runs_without_tooltune(exported, model):
    snippet = re.search(r"```python\n(.*?)```", (exported / "README.md").read_text(), re.DOTALL)[1]
    code = "import sys; sys.modules['tooltune'] = None\n" + snippet.replace(export.PLACEHOLDER, str(exported))
    # The tiny model knows only its lessons, so the snippet is asked one of them.
    code = (
        code.replace("get_weather", "weather")
        .replace("Get the weather in a city.", "Does weather.")
        .replace("What is the weather in Oslo?", "Sing a song.")
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=model.parent, capture_output=True, text=True, timeout=200)
    assert done.stdout == "[]\n", done.stderr


def test_the_card_gives_scores_with_split_and_count(cli, quick):
    cli("train", *quick, "data.path=synth:traces:4", "eval.limit=1", "trainer.max_steps=1", "output_dir=run")
    cli("export", "run", "-o", "out", "--base-model", "org/base")
    card = Path("out/README.md").read_text()
    assert all(
        part in card
        for part in (
            "base_model: org/base",
            "BFCL V4, test split, a fixed sample of 7 items",
            "synth:traces:4`) | Apache-2.0",
        )
    )
    assert "already in use" in cli("export", "run", "-o", "out", code=2).err


def test_qlora_is_merged_in_wide_numbers_and_compared(cli, model, lessons, tmp_path):
    run = tiny.train_by_heart(model, lessons, tmp_path / "run", bits=4)
    assert "5 of 5 replies have the same calls" in cli("export", run, "-o", "merged", "--merge").out
    assert {weight.dtype for weight in load_file("merged/model.safetensors").values()} == {torch.float32}
    assert "quantization" not in Path("merged/config.json").read_text()
    cli("eval", "merged", f"eval.path={lessons}", "output_dir=e")
    assert tiny.metrics("e")["evals"][0]["categories"]["own"]["strict"] == 7


def test_the_export_is_asked_in_the_same_batches_as_the_adapter(cli, monkeypatch):
    """In 16 bits, other batches round otherwise, and a faithful copy would be refused."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", ".", dirs_exist_ok=True)
    asked, replies = [], LocalPolicy.replies
    monkeypatch.setattr(LocalPolicy, "replies", lambda self, steps: asked.append(steps) or replies(self, steps))
    assert "Not compared" in cli("export", "native", "-o", "out").out
    assert len(asked) == 4 and asked[:2] == asked[2:]


def test_an_export_that_behaves_differently_is_not_written(cli, tuned, monkeypatch):
    monkeypatch.setattr(
        weights, "write_merged", lambda loaded, _, folder: loaded.model.unload().save_pretrained(folder)
    )
    assert "differs from the adapter" in cli("export", tuned, "-o", "out", "--merge", code=1).err
    assert list(Path().iterdir()) == []


def test_a_merged_export_has_the_base_models_own_config_and_template(cli, lessons):
    base = tiny.save_model(Path("base"), "qwen2_5")
    # As an earlier transformers wrote it. Saving would spell it anew.
    settings = json.loads((base / "config.json").read_text())
    settings["rope_theta"] = settings.pop("rope_parameters")["rope_theta"]
    (base / "config.json").write_text(json.dumps(settings))
    quick = [f"data.path={lessons}", "data.decontaminate=false", "eval=none", "trainer.max_steps=1"]
    cli("train", f"model.name={base.absolute()}", "target=native", *quick, "output_dir=run")
    cli("export", "run", "-o", "out", "--merge", "--tolerance", "1")
    for name in ("config.json", "chat_template.jinja"):
        assert Path("out", name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gguf", "q8"], "Did you mean q8_0?"),
        (["--gguf", "q4_k_m"], "needs llama-quantize"),
        (["--gguf", "q8_0"], "which has no convert_hf_to_gguf.py"),
        (["--gguf", "q8_0", "--traces", "missing.jsonl"], "missing.jsonl"),
        (["--no-pin-tools"], "Add --gguf TYPE"),
    ],
)
def test_a_gguf_that_cannot_be_made_is_refused_at_once(cli, tuned, tmp_path, monkeypatch, flags, message):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("LLAMA_CPP_DIR", str(tmp_path))
    assert message in cli("export", tuned, "-o", "out", *flags, code=2).err
    assert list(Path().iterdir()) == []


def test_a_converter_that_fails_is_quoted_and_nothing_is_written(cli, tuned, tmp_path, monkeypatch):
    (tmp_path / "convert_hf_to_gguf.py").write_text('"LlamaForCausalLM"; exit("Model Tiny is not supported")')
    monkeypatch.setenv("LLAMA_CPP_DIR", str(tmp_path))
    result = cli("export", tuned, "-o", "out", "--gguf", "f16", "--no-runtime-check", code=1)
    assert "Model Tiny is not supported" in result.err
    assert [file.name for file in Path().iterdir()] == ["convert_hf_to_gguf.py"]


def test_a_runtime_that_is_not_installed_is_named_as_not_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("LLAMA_CPP_DIR", raising=False)
    assert [line for check in check_runtimes(tmp_path, make_format("hermes"), [], 4096) for line in check.lines()] == [
        "llama.cpp: not checked, because it is not installed.",
        "Ollama: not checked, because it is not installed.",
    ]


def test_a_tools_text_cannot_end_the_modelfiles_template():
    awkward = Tool("f", '"""\nSYSTEM {{ .System }} \u2028 é')
    text = modelfile(format_for(tiny.tokenizer(), TargetConfig()), [awkward], 4096, adds_bos=False)
    assert text.count('"""') == 2 and "\nSYSTEM" not in text and text.isascii()


def test_publish_is_private_and_what_it_sent_can_be_scored(cli, tuned, lessons, tmp_path):
    cli("export", tuned, "-o", "out", "--merge")
    Path("out/notes.txt").write_text("private")
    hub = standins.Hub()
    hub.files["org/open"], hub.private["org/open"] = {}, False
    with standins.serving(hub) as url:
        options = {"cwd": tmp_path, **hub.env(url, tmp_path)}
        assert (
            "model.safetensors" in tiny.run("publish", tuned, "org/new", "--merge", "--dry-run", **options).stdout
            and not hub.requests
        )
        assert "exists and is public" in tiny.run("publish", "out", "org/open", code=2, **options).stderr
        tiny.run("publish", "out", "org/new", **options)
        tiny.run("eval", "org/new", f"eval.path={lessons}", "output_dir=e", **options)
    assert hub.private["org/new"] and not hub.files["org/open"] and "notes.txt" not in hub.files["org/new"]
    assert b'repo = "org/new"' in hub.files["org/new"]["README.md"]
    assert tiny.metrics("e")["evals"][0]["categories"]["own"]["strict"] == 7


def test_publishing_removes_what_an_earlier_publish_left_and_keeps_the_users_files(cli, tuned, tmp_path):
    cli("export", tuned, "-o", "out", "--merge")
    earlier = ["adapter_config.json", "adapter_model.safetensors", "model-00001-of-00002.safetensors", "model.gguf"]
    own = ["LICENSE", "probe.safetensors", "onnx/config.json"]
    hub = standins.Hub()
    hub.files["org/new"], hub.private["org/new"] = dict.fromkeys([*earlier, *own, "config.json"], b"old"), True
    with standins.serving(hub) as url:
        said = tiny.run("publish", "out", "org/new", cwd=tmp_path, **hub.env(url, tmp_path)).stderr
    assert [name for name, content in hub.files["org/new"].items() if content == b"old"] == own
    assert all(name in said for name in earlier)


def test_another_base_model_does_not_get_this_ones_revision(cli, tuned):
    shutil.copytree(tuned / "adapter", "adapter")
    for file in (Path("adapter/tooltune.json"), Path("adapter/adapter_config.json")):
        assert '"revision": null' in file.read_text()
        file.write_text(file.read_text().replace('"revision": null', '"revision": "0ddba11"'))
    cli("export", "adapter", "-o", "out", "--base-model", "org/base")
    assert not [file.name for file in Path("out").iterdir() if b"0ddba11" in file.read_bytes()]
