"""What users stored with a release still opens, and what they wrote against it still runs.

`fixtures/v1` is what format version 1 stores. It never changes.
"""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoTokenizer

import tooltune
from tests import tiny
from tooltune.cli import parser
from tooltune.config import flatten

FROZEN = Path(__file__).parents[1] / "fixtures/v1"
INTERFACE = json.loads((FROZEN / "interface.json").read_text())
OWN = ["eval.path=lessons.jsonl", "eval.max_new_tokens=80"]
ADAPTERS = ["finished", "hybrid", "native"]


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)


def predictions(run):
    return {file.parent.name: tiny.read(file) for file in Path(run).glob("eval/*/predictions.jsonl")}


def assert_holds(now, then):
    """A later release may add keys to a record, but keeps those that it had."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    elif isinstance(then, list):
        for ours, theirs in zip(now, then, strict=True):
            assert_holds(ours, theirs)
    else:
        assert now == then


def test_traces_are_read_back_whole():
    traces, report = tooltune.read_traces(FROZEN / "traces.jsonl")
    assert traces == tiny.read(FROZEN / "traces.jsonl")
    assert not report["dropped"] and not report["steps_dropped"]


@pytest.mark.parametrize("source", ADAPTERS)
def test_an_adapter_scores_the_same_under_the_same_name(stored, cli, source):
    cli("eval", source, *OWN, "output_dir=again")
    assert_holds(predictions("again"), predictions(f"scores/{source}"))
    assert_holds(tiny.metrics("again")["evals"], tiny.metrics(f"scores/{source}")["evals"])


def test_a_saved_evaluation_is_continued(stored, cli):
    (journal,) = Path("scores/hybrid").glob("eval/*/predictions.jsonl")
    first = tiny.read(journal)[0] | {"text": "saved earlier"}
    tiny.write(journal, [first])
    cli("eval", "hybrid", *OWN, "output_dir=scores/hybrid")
    (rows,) = predictions("scores/hybrid").values()
    assert_holds(rows[0], first)
    assert len(rows) == 7


def test_a_bfcl_evaluation_keeps_its_name(stored, cli):
    cli("eval", "finished", "eval.categories=all", "eval.limit=3", "eval.max_new_tokens=1", "output_dir=bfcl")
    assert list(predictions("bfcl")) == [INTERFACE["bfcl_evaluation"]]


@pytest.mark.parametrize("merge", [[], ["--merge"]], ids=["adapter", "merged"])
@pytest.mark.parametrize("source", ADAPTERS)
def test_an_adapter_exports_with_the_prompt_that_it_was_trained_on(stored, cli, source, merge):
    cli("export", source, "-o", "exported", *merge)
    trained = AutoTokenizer.from_pretrained(FROZEN / ("finished/adapter" if source == "finished" else source))
    exported = AutoTokenizer.from_pretrained("exported")
    for row in tiny.read("traces.jsonl"):
        then = trained.apply_chat_template(row["messages"], tools=row["tools"])
        assert exported.apply_chat_template(row["messages"], tools=row["tools"]) == then
    cli("eval", "exported", *OWN, "output_dir=again")
    assert_holds(list(predictions("again").values()), list(predictions(f"scores/{source}").values()))


@pytest.mark.parametrize("run", ["stopped", "stopped-native"])
def test_a_stopped_run_resumes_to_the_adapter_of_an_unbroken_one(stored, cli, run):
    cli("train", f"resume={run}")
    assert tiny.metrics(run)["status"] == "finished"
    unbroken, resumed = load_file(f"{run}.unbroken.safetensors"), tiny.weights(run)
    assert resumed.keys() == unbroken.keys()
    for name, weight in unbroken.items():  # Rounding differs from one processor to the next.
        assert torch.dist(resumed[name], weight) < 1e-2 * weight.norm()


def test_a_finished_run_loses_nothing_when_it_is_opened_again(stored, cli):
    cli("train", "resume=finished")
    assert_holds(tiny.metrics("finished"), tiny.metrics(FROZEN / "finished"))
    assert predictions("finished") == predictions(FROZEN / "finished")
    cli("report", "finished", "stopped", "scores/native", "study", "-o", "report.html")
    assert "epoch 1" in Path("report.html").read_text()


def test_a_study_goes_on_to_the_same_findings(stored, cli):
    cli("study", "study.yaml", "output_dir=study")
    now, then = (json.loads((root / "study/study.json").read_text()) for root in (Path(), FROZEN))
    assert now["findings"] == then["findings"]
    for arm, score in then["scores"].items():
        assert now["scores"][arm]["categories"] == score["categories"]


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_every_flag_is_still_taken(command):
    released = INTERFACE["commands"][command]
    words = [command, *released["positional"]]
    for flag, facts in released["flags"].items():
        words += [flag, "1"] if facts["required"] else []
    assert parser.parse(words).command == command
    for flag, facts in released["flags"].items():
        for value in facts["choices"] or ["1"]:
            given = [flag, value] if facts["takes_value"] else [flag]
            assert parser.parse(words + given).command == command


@pytest.mark.parametrize("command", INTERFACE["keys"])
def test_every_key_is_still_taken(cli, command):
    keys = INTERFACE["keys"][command]
    words = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
    composed = flatten(yaml.safe_load(cli(command, *words, "--cfg", "job").out))
    assert composed.keys() >= keys.keys()


def test_every_preset_and_recipe_is_still_there(cli):
    assert cli("recipes").out and all(cli("recipes", name).out for name in INTERFACE["recipes"])
    assert all(cli("train", preset, "--cfg", "job").out for preset in INTERFACE["presets"])


def test_every_python_name_and_argument_is_still_there():
    assert all(getattr(tooltune, name) for name in INTERFACE["names"])
    assert tooltune.ChatTooltune.model_fields.keys() >= set(INTERFACE["chat_model_fields"])
    for name, released in INTERFACE["arguments"].items():
        now = list(inspect.signature(getattr(tooltune, name)).parameters)
        assert [argument for argument in now if argument in released] == released
