"""What an export must show before it is written, and the report on its held-out tasks."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests import templates, tiny
from tests.exporting import families
from tooltune.config import TargetConfig
from tooltune.exporting import export, vllm, weights
from tooltune.exporting.comparison import means_the_same
from tooltune.exporting.samples import Samples
from tooltune.formats.frames import format_for


@pytest.fixture
def run(cli, tuned, lessons):
    """A copy of the tuned run, as if it had held its lessons out."""
    shutil.copytree(tuned, "run")
    rows = [row | {"id": f"private.jsonl:{number}"} for number, row in enumerate(tiny.read(lessons))]
    tiny.write("run/validation.jsonl", rows)
    settings = Path("run/config.yaml")
    settings.write_text(settings.read_text().replace("max_new_tokens: 512", "max_new_tokens: 96"))
    return Path("run")


def row_of(text, player):
    return next(line for line in text.splitlines() if line.strip(" |").startswith(player))


def test_the_terminal_the_card_and_the_report_give_the_rates_and_each_changed_verdict(cli, run):
    result = cli("export", run, "-o", "out", "--merge", "--max-tasks", "4")
    card, page = Path("out/README.md").read_text(), (run / "report.html").read_text()
    for text in (result.out, card):
        assert "4 of the 5 held-out tasks" in text and "Unwanted writes" in text
        assert "0 of 4" in row_of(text, "starting model")
        assert "4 of 4" in row_of(text, "adapter") and "4 of 4" in row_of(text, "export in transformers")
    assert card.count("| passed | passed |") == page.count("<td>passed<td>passed") == 4
    assert "private.jsonl" in result.out and "private.jsonl" in page and "private" not in card
    assert "Playing 4 tasks: adapter" in result.err


def test_the_runs_own_tasks_are_played_before_its_validation_split(cli, run):
    tiny.write("tasks.jsonl", [{"messages": tiny.LESSONS[1].to_json()["messages"]}])
    settings = run / "config.yaml"
    settings.write_text(settings.read_text().replace("tasks: null", f"tasks: {Path('tasks.jsonl').absolute()}"))
    assert "on the 1 held-out tasks" in cli("export", run, "-o", "out").out


def test_an_export_that_does_clearly_worse_on_the_tasks_is_not_written(cli, run, monkeypatch):
    # The sample steps would show it first, so only the tasks are left to.
    monkeypatch.setattr(export.ExportChecks, "fault", lambda *_: "")
    monkeypatch.setattr(
        weights, "write_merged", lambda loaded, _, folder: loaded.model.unload().save_pretrained(folder)
    )
    err = cli("export", run, "-o", "out", "--merge", code=1).err
    assert "passes 0 of 5 tasks, where the adapter passes 5" in err
    assert list(Path().iterdir()) == [run] and "Not written." in (run / "report.html").read_text()


def test_a_check_that_compared_no_call_has_not_passed(cli, quick, monkeypatch):
    steps = Samples.steps
    monkeypatch.setattr(Samples, "steps", lambda samples, fmt: steps(samples, fmt, count=2))
    cli("train", *quick, "eval=none", "trainer.max_steps=1", "output_dir=run")
    assert "made no call on 2 sample steps" in cli("export", "run", "-o", "out", "--merge", code=1).err
    assert not Path("out").exists()
    # A plain export is the adapter's own bytes.
    assert "NOT PASSED" in cli("export", "run", "-o", "out").out and "NOT PASSED" in Path("out/README.md").read_text()


def test_a_base_model_is_exported_for_comparison(cli, model, lessons):
    out = cli("export", model, "-o", "out", "--traces", lessons, "--max-tasks", "1").out
    assert "0 of 1" in row_of(out, "starting model") and "0 of 1" in row_of(out, "export in transformers")
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file(model / "model.safetensors"))
    assert "not trained any further" in Path("out/README.md").read_text()
    assert not [file for file in Path("out").iterdir() if str(model.parent).encode() in file.read_bytes()]
    row = tiny.LESSONS[1].to_json()
    prompt = AutoTokenizer.from_pretrained("out").apply_chat_template(row["messages"], row["tools"], tokenize=False)
    assert "Does weather." in prompt


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ('<s>{"b":"\\u003c","a":3}\n<s>Go -1 0.123457', True),
        ("<s>{'a': 3.0, 'b': '<'}<s>Go -1 0.1234567", True),
        ('<s>{"b": "<"}<s>Go -1 0.1234567', False),
        ('<s>{"a": 3.0, "b": "<"}<s>Go 1 0.1234567', False),
        ('<s>{"a": 3.0, "b": "<"} Go -1 0.1234567', False),
        ('<s>Go -1 0.1234567<s>{"a": 3.0, "b": "<"}', False),
    ],
)
def test_spelling_and_the_order_of_keys_change_no_meaning(other, same):
    assert means_the_same('<s>{"a": 3.0, "b": "<"}<s>Go -1 0.1234567', other, ["<s>"]) is same


@pytest.fixture
def one_step(cli, quick, monkeypatch):
    """Trains a base model for one update, and exports the adapter without asking it anything."""
    monkeypatch.setattr(Samples, "steps", lambda *_: [])

    def train_and_export(base):
        settings = ["target=native", "eval=none", "trainer.max_steps=2", "trainer.learning_rate=0.05", "output_dir=run"]
        cli("train", *quick, f"model.name={base.absolute()}", *settings)
        cli("export", "run", "-o", "out")

    return train_and_export


def test_qwen3_5s_adapter_fits_the_whole_model_as_vllm_builds_it_and_the_text_half(one_step):
    one_step(base := families.save(Path("base"), "qwen3.5"))
    ids = torch.tensor([[5, 6, 7]])
    logits = []
    for loader in (AutoModelForCausalLM, AutoModelForImageTextToText):
        untuned = loader.from_pretrained(base)
        before = untuned(ids).logits
        logits.append(PeftModel.from_pretrained(untuned, "out")(ids).logits)
        assert not torch.allclose(before, logits[-1], atol=1e-2)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_an_exported_template_keeps_the_date_of_training(one_step):
    one_step(families.save(Path("base"), "llama-3.2"))
    messages = [{"role": "user", "content": "Go"}]
    assert "26 Jul 2024" in AutoTokenizer.from_pretrained("out").apply_chat_template(messages, tokenize=False)


def test_a_model_that_the_converter_does_not_know_is_refused_before_it_is_loaded(cli, tuned, tmp_path, monkeypatch):
    (tmp_path / "convert_hf_to_gguf.py").write_text(json.dumps("OtherForCausalLM"))
    monkeypatch.setenv("LLAMA_CPP_DIR", str(tmp_path))
    monkeypatch.setattr(export.models, "load", None)
    assert "does not know LlamaForCausalLM" in cli("export", tuned, "-o", "out", "--gguf", "f16", code=2).err


@pytest.mark.parametrize(
    ("template", "target", "parser"),
    [
        (templates.source("qwen3"), "native", "hermes"),
        (templates.source("qwen3").replace("<|im_start|>", "<|start_of_role|>"), "native", "granite4"),
        (templates.source("qwen3_5_nothink"), "native", "qwen3_coder"),
        (templates.source("lfm2_2_5_v4"), "native", "lfm2"),
        (templates.source("qwen3_5_nothink"), "hermes", "hermes"),
        (templates.source("qwen3"), "json", ""),
    ],
    ids=range(6),
)
def test_each_form_names_its_parser_in_vllm(template, target, parser):
    assert vllm.tool_call_parser(format_for(templates.tokenizer_with(template), TargetConfig(target))) == parser
