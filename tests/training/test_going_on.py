"""`model.adapter`: a run that starts from an earlier one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests import standins, tiny


@pytest.fixture
def more(lessons):
    return [f"data.path={lessons}", "data.decontaminate=false", "trainer.max_steps=1", "trainer.warmup_steps=0"]


def card(folder):
    return json.loads((Path(folder) / "tooltune.json").read_text())


def test_epoch_0_is_the_adapter_and_the_card_keeps_the_lineage(cli, tuned, more, lessons):
    scored = [f"eval.tasks={lessons}", "eval.max_new_tokens=96"]
    cli("train", f"model.adapter={tuned}", *more, *scored, "trainer.learning_rate=0", "output_dir=second")
    assert tiny.metrics("second")["evals"][0]["categories"]["tasks"]["strict"] == len(tiny.LESSONS)
    start, same = map(tiny.weights, [tuned, "second"])
    assert start.keys() == same.keys() and all(torch.equal(start[name], same[name]) for name in start)

    cli("export", "second", "-o", "merged", "--merge")
    cli("train", "model.adapter=merged", *more, *scored, "lora.r=2", "output_dir=third")
    assert tiny.metrics("third")["evals"][0]["categories"]["tasks"]["strict"] == len(tiny.LESSONS)
    cli("export", "third", "-o", "out")
    text = Path("out/README.md").read_text()
    hashes = [parent["sha256"][:12] for parent in card("out")["lineage"]]
    assert f"1. A local adapter, SHA-256 `{hashes[0]}`, trained by SFT.\n  2. A local adapter" in text
    assert str(tuned) not in text + json.dumps(card("out"))


def test_it_brings_its_format_and_refuses_another(cli, quick, more):
    cli("train", *quick, "target=hybrid", "target.trigger=<GO>", "eval=none", "lora.r=4", "output_dir=first")
    going_on = ["train", "model.adapter=first", *more, "eval=none"]
    assert "was trained with target=hybrid" in cli(*going_on, "target=json", code=2).err
    assert "its own LoRA settings, where r is 4" in cli(*going_on, "lora.r=8", code=2).err
    cli(*going_on, "output_dir=second")
    for key in ("model", "target", "frame", "stops"):
        assert card("second/adapter")[key] == card("first/adapter")[key]
    first, second = map(tiny.weights, ["first", "second"])
    assert first.keys() == second.keys() and not any(torch.equal(first[name], second[name]) for name in first)
    cli("train", "resume=second")
    shutil.copy("second/adapter/adapter_model.safetensors", "first/adapter")
    assert "began with model" in cli("train", "resume=second", code=2).err


def test_an_adapter_on_the_hub_is_named_in_the_lineage_and_refused_as_a_base_model(tuned, more, tmp_path):
    hub = standins.Hub()
    hub.files["team/caller"] = {file.name: file.read_bytes() for file in (tuned / "adapter").iterdir()}
    with standins.serving(hub) as url:
        env = hub.env(url, tmp_path)
        tiny.run("train", "model.adapter=team/caller", *more, "eval=none", "output_dir=run", cwd=tmp_path, **env)
        refused = tiny.run("train", "model.name=team/caller", *more, cwd=tmp_path, code=2, **env)
    assert card(tmp_path / "run/adapter")["lineage"][0]["name"] == "team/caller"
    assert "Pass model.adapter=team/caller" in refused.stderr


@pytest.mark.parametrize("inside", ["", "adapter"])
def test_an_adapter_given_as_the_base_model_gets_a_message_that_names_the_key(cli, tuned, more, inside):
    assert f"Pass model.adapter={tuned / inside}" in cli("train", f"model.name={tuned / inside}", *more, code=2).err
