import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests import standins, tiny
from tooltune.config import TargetConfig
from tooltune.formats.frames import format_for
from tooltune.shipping import export, weights
from tooltune.training.tokenising import tokenise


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
    assert "of 16 sample prompts" in cli("export", run, "-o", "merged", "--merge").out
    assert {weight.dtype for weight in load_file("merged/model.safetensors").values()} == {torch.float32}
    assert "quantization" not in Path("merged/config.json").read_text()
    cli("eval", "merged", f"eval.path={lessons}", "output_dir=e")
    assert tiny.metrics("e")["evals"][0]["categories"]["own"]["strict"] == 7


def test_an_export_that_behaves_differently_is_not_written(cli, tuned, monkeypatch):
    monkeypatch.setattr(
        weights, "write_merged", lambda loaded, _, folder: loaded.model.unload().save_pretrained(folder)
    )
    assert "differs from the adapter" in cli("export", tuned, "-o", "out", "--merge", code=1).err
    assert list(Path().iterdir()) == []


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
